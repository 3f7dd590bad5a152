import io
import re
from pathlib import Path
from urllib.parse import unquote

import pandas as pd
import pytest
from conftest import IMPLANTS
from detectors import LearntStripes, Noise, Stripes
from made_up import large_zoo

from trojbench import InputError
from trojbench.report.formats import to_csv
from trojbench.report.leaderboard import Leaderboard
from trojbench.report.publish import Report
from trojbench.results import records

LEADERBOARDS = Path(__file__).parents[2] / "leaderboards"


@pytest.fixture
def recorded(bench, tmp_path):
    def run(name, /, *methods, **settings):
        bench.run(*methods, out=tmp_path / "out", **(IMPLANTS | {"models": 2} | settings))
        file = tmp_path / "boards" / "suite" / f"{name}.jsonl"
        file.parent.mkdir(parents=True, exist_ok=True)
        return (tmp_path / "out" / "records.jsonl").replace(file)

    return run


def test_committed_tables_agree_with_their_records():
    board = Leaderboard(LEADERBOARDS)
    assert board.reports and board.stale_files() == []


def test_a_changed_record_is_noticed(recorded, tmp_path):
    file = recorded("one", "badnet", Stripes)
    Leaderboard(tmp_path / "boards").write()
    assert Leaderboard(tmp_path / "boards").stale_files() == []
    (zoo,) = records.load(file)
    zoo.models[0].scans["Stripes"].score = -1
    file.write_text(records.dump([zoo]))
    assert "suite/scores.csv" in Leaderboard(tmp_path / "boards").stale_files()


def test_published_figures_stand_beside_a_suites_own(recorded, tmp_path):
    folder = recorded("one", "badnet,tb").parent
    (folder / "published.csv").write_text("attack,asr,source\nbadnet,0.123,Its paper\n")
    Leaderboard(folder.parent).write()
    lines = (folder / "summary.md").read_text().splitlines()
    badnet, blend = (next(line for line in lines if line.startswith(f"| {name} |")) for name in ("badnet", "tb"))
    assert "| 0.123 | Its paper |" in badnet and "0.123" not in blend


def test_a_defenses_published_figures_stand_beside_its_mean_over_the_experiments(recorded, tmp_path):
    files = recorded("one", "badnet", "l1-layer,scale-up"), recorded("two", "tb", "l1-layer", epochs=3)
    (files[0].parent / "published-defenses.csv").write_text("defense,figures,source\nl1-layer,ASR 0.123,Its paper\n")
    (report,) = Leaderboard(tmp_path / "boards").reports.values()
    repairs, filters = ({h: c.text for h, c in zip(v.header, v.rows[0], strict=True)} for v in report.views[:2])
    models = [model for file in files for model in records.load(file)[0].models if model.poisoned]
    mean = sum(model.mitigations["l1-layer"].asr for model in models) / len(models)
    assert (repairs["Attacks"], repairs["ASR"], repairs["Published"]) == ("2", f"{mean:.2f}", "ASR 0.123")
    assert filters["Method"] == "scale-up" and "Published" not in filters


def test_a_quote_for_a_variant_stands_beside_that_variant_alone(recorded, tmp_path):
    recorded("plain", "badnet")
    (zoo,) = records.load(recorded("less", "badnet", **{"name": "rate 0.1", "attack.rate": 0.1}))
    setting = f"{zoo.protocol.dataset},{zoo.protocol.arch},standard,all-to-one,badnet,,asr"
    header = "paper,table,dataset,arch,training,goal,attack,defense,measure,value,sd,variant"
    (tmp_path / "boards/quoted.csv").write_text(f"{header}\np,1,{setting},0.9,0,\np,2,{setting},0.8,0,rate 0.1\n")
    (view,) = Leaderboard(tmp_path / "boards").quoted
    assert [(row[0].text, row[1].text.endswith("rate 0.1")) for row in view.rows] == [("1", False), ("2", True)]


def test_records_merge_within_a_protocol_only(recorded, tmp_path):
    recorded("a", "badnet", Stripes)
    recorded("b", "badnet", [Stripes, Noise])
    recorded("c", "badnet", Stripes, seed=1)
    recorded("longer", "badnet", Stripes, epochs=9)
    recorded("other-data", "badnet", Stripes, **{"dataset.width": 18})
    recorded("other-patch", "badnet", Stripes, **{"badnet.height": 4})
    (report,) = Leaderboard(tmp_path / "boards").reports.values()
    assert list(report.tables["attacks"].n) == [4, 2, 2, 2]
    assert report.tables["attacks"].experiment.is_unique
    assert list(report.sections[0].tables["detection"].n_clean) == [4, 2]


def test_two_cross_validations_of_one_control_are_not_pooled(recorded):
    files = [recorded(attack, attack, LearntStripes, models=5, admit_asr=0) for attack in ("badnet", "tb")]
    assert len(records.merge(zoo for file in files for zoo in records.load(file))) == 2


@pytest.mark.parametrize(
    ("text", "message"), [("{", "line 1"), ('{"format": 2}', "format 2"), ("[]", "not a trojbench")]
)
def test_bad_records_are_named(tmp_path, text, message):
    (tmp_path / "bad.jsonl").write_text(text)
    with pytest.raises(InputError, match=f"bad.jsonl.*{message}"):
        Leaderboard(tmp_path)


def test_users_text_stays_text(recorded):
    file = recorded("one", "badnet,tb", [Stripes, Noise], admit_asr=0)
    file.write_text(file.read_text().replace('"badnet"', '"=1+1"').replace('"Stripes"', r'"<b>$\\x_&%</b>"'))
    report = Report("<i>", records.load(file))
    files, page = report.files(), report.page()
    assert pd.read_csv(io.StringIO(files["attacks.csv"])).attack[0] == "'=1+1"
    assert not any(",=1+1" in text or "\n=1+1" in text for name, text in files.items() if name.endswith(".csv"))
    assert "<b>$" not in page and "<i>" not in page and "&lt;b&gt;$" in page
    assert r"\textless{}b\textgreater{}\$\textbackslash{}x\_\&\%" in files["tables/detection.tex"]
    assert r"\<b\>" in files["tables/detection.md"]


def test_negative_numbers_stay_numbers():
    assert (
        to_csv(pd.DataFrame({"score": [-1.5], "gap": ["-0.10 [-0.20, 0.00]"]}))
        == 'score,gap\n-1.5,"-0.10 [-0.20, 0.00]"\n'
    )


def test_a_detector_that_met_only_some_attacks_is_not_ranked_on_all(recorded):
    files = recorded("a", "badnet,tb", Stripes, admit_asr=0), recorded("b", "badnet", Noise, admit_asr=0)
    table = Report("", records.merge(zoo for file in files for zoo in records.load(file))).tables["detection"]
    assert list(table[table.attack == "all"].defense) == ["Stripes"] and "Noise" in set(table.defense)


def test_the_front_page_ranks_each_kind_and_every_link_leads_somewhere(tmp_path):
    for place in ("one #1", "two"):
        (tmp_path / place).mkdir()
        (tmp_path / place / "records.jsonl").write_text(records.dump([large_zoo(3, 4, 2, 2, models=5)]))
    board = Leaderboard(tmp_path)
    board.write()
    views = [standing.view for standing in board.standings]
    assert [view.title for view in views] == [
        f"{kind} on CIFAR-10" for kind in ("Detectors", "Repairs", "Input filters")
    ]
    for view in views:
        merits = [float(row[2].text.split()[0]) for row in view.rows]
        assert merits == sorted(merits, reverse=True) and "Seconds" in view.header
    for page in tmp_path.rglob("*.html"):
        links = re.findall(r'<a href="([^"#]+)"', page.read_text())
        assert {".csv", ".tex", ".html"} <= {Path(link).suffix for link in links}
        assert [link for link in links if not (page.parent / unquote(link)).is_file()] == []
