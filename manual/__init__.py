"""What builds the manual: the site's MkDocs hooks, and the README's picture. It is not installed."""
