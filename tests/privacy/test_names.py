"""A folder's name leaves a site only if the run lists it or the owner approved it."""

import pytest

from fedsap_app import InputError
from fedsap_app.federation.messages import header
from fedsap_app.results.folder import RunFolder
from tests.privacy.sites import LDA, allowing, serve, watched
from tests.support import NAMES, told, write_class

STRAY = "SURNAME_GIVEN 1961-03-04 recheck"


@pytest.mark.parametrize(
    ("policy", "run"),
    [
        ({}, LDA | {"report": True}),
        ({"classes": NAMES[:4]}, LDA | {"data.classes": []}),
        (
            {"weights": True},
            {"method": "ssd", "rounds": 1, "data.classes": [], "data.image-size": 8},
        ),
    ],
    ids=["listed", "approved", "without labels"],
)
def test_a_stray_folders_name_stays_at_its_site(nodes, sites, tmp_path, caplog, policy, run):
    write_class(sites / "a" / STRAY, 0, 4, start=100)
    (sites / "a/one").rename(sites / "a/ONE")
    replies = watched(allowing(nodes, policy), tmp_path / "run", run)
    said = " ".join(told(reply) for reply in replies["a"])
    assert "recheck" not in said and "ONE" not in said
    elsewhere = ["run", "state/b", "state/c", "state/a/latest"]
    files = [
        path for at in elsewhere for path in (tmp_path / at).resolve().rglob("*") if path.is_file()
    ]
    assert len(files) > 10 and not [path for path in files if b"recheck" in path.read_bytes()]
    assert STRAY in caplog.text  # The owner's log.
    if run["method"] == "fedlda":
        assert RunFolder(tmp_path / "run").read_summary()["classes"] == sorted(NAMES[:4])
        assert "a leaves out 1 of its classes" in said


def test_a_site_with_none_of_the_names_says_what_to_do(nodes, tmp_path):
    with pytest.raises(InputError, match=r"rule classes .* data\.classes=A,B,C"):
        serve(nodes, tmp_path / "run", {"data.classes": "cat,dog"})
    assert serve(nodes, tmp_path / "run", {"rounds": 1}).read_summary()["clients"] == 3


def test_a_site_that_trains_alone_tells_no_counts(nodes, tmp_path):
    reply = watched(nodes, tmp_path / "run", {"method": "local", "rounds": 1})["a"][0]
    assert '"counts":{},"train_images":0' in header(reply, "body")


def test_an_alias_leaves_under_the_listed_name(nodes, sites, tmp_path):
    (sites / "a/one").rename(sites / "a/eins")
    replies = watched(nodes, tmp_path / "run", LDA | {"data.aliases.eins": "one"})
    enrolment = header(replies["a"][0], "body")
    assert '"one":"one"' in enrolment and "eins" not in enrolment
