title: Twin paper, Tables 4 and 5, under standard training
extends: twin-pgd
training: standard
