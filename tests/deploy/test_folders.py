import subprocess
import sys

import pytest
from flwr.cli.build import build_fab_from_disk

from fedsap_app import InputError
from fedsap_app.deploy import folders, machines
from fedsap_app.deploy.bundles import Bundle
from fedsap_app.deploy.layout import read_site
from fedsap_app.deploy.machines import site_programs
from fedsap_app.federation.engines.submitting import stage_app
from fedsap_app.models.weights import locate_weights
from fedsap_app.privacy.policy import Policy
from tests.deploy.machines import init as local
from tests.support import RESNET, ROOT


def init(out, sites=("a", "b"), host="fl.example.org", models=()):
    folders.init(host, sites, out, 8443, 9093, models)
    return out


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_each_private_key_is_only_where_it_belongs(tmp_path):
    root = init(tmp_path / "fed")
    keys = {path: text for path, text in contents(root).items() if b"PRIVATE KEY" in text}
    names = {str(path.relative_to(root)) for path in keys}
    assert names == {"server/ca.key", "server/server.key", "sites/a/site.key", "sites/b/site.key"}
    assert len(set(keys.values())) == 4
    assert {path.stat().st_mode & 0o777 for path in keys} == {0o600}
    assert not any(str(tmp_path).encode() in text for text in contents(root).values())


def test_adding_a_site_changes_nothing_else_and_bundles_the_weights(tmp_path):
    root = init(tmp_path / "fed", ["a"], models=[RESNET])
    before = contents(root)
    site = folders.add_site(root, "Hôpital Nord")
    assert before.items() <= contents(root).items()
    assert (root / "server/keys/Hôpital Nord.pub").exists()
    (bundle,) = (site / "weights").iterdir()
    assert locate_weights(RESNET, bundle).digest == locate_weights(RESNET).digest


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"sites": ["a", "A"]}, "already a site named A"),
        ({"sites": ["../x"]}, "cannot name a site"),
        ({"sites": ["a", ""]}, "cannot name a site"),
        ({"host": "x; return 200"}, "name or address alone"),
        ({"host": "x:80"}, "--port"),
        ({"models": ["cnn"]}, "not a pretrained model"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, options, expected):
    with pytest.raises(InputError, match=expected):
        init(tmp_path / "fed", **options)
    assert not list(tmp_path.iterdir())


def test_keys_are_never_overwritten(tmp_path):
    with pytest.raises(InputError, match="add-site"):
        init(init(tmp_path / "fed"))


def test_a_site_with_a_mistake_does_not_start(tmp_path):
    site = local(tmp_path / "fed", ["a"]).with_name("sites") / "a"
    with pytest.raises(InputError, match="--data FOLDER"):
        machines.start(site, {})
    with (site / "site.yaml").open("a") as file:
        file.write("devise: cpu\n")
    with pytest.raises(InputError, match="Did you mean device"):
        machines.start(site, {})


def test_the_demo_prepares_three_machines(tmp_path):
    subprocess.run(
        [sys.executable, ROOT / "docker/demo.py", tmp_path], check=True, capture_output=True
    )
    assert len(list(tmp_path.glob("*/start.sh"))) == 3
    assert sorted(path.name for path in (tmp_path / "b/data").iterdir()) == list("456789")


def test_with_own_keys_the_operator_writes_none(tmp_path):
    folders.init("localhost", ["a", "b"], tmp_path / "fed", 8443, 9093, [], own_keys=True)
    site = tmp_path / "fed/sites/b"
    assert {path.parent.name for path in tmp_path.rglob("*.key")} == {"server"}
    with pytest.raises(InputError, match="make-key"):
        machines.start(site, {})
    assert folders.make_key(site, replace=False) == site / "b.pub"
    assert (site / "site.key").stat().st_mode & 0o777 == 0o600
    with pytest.raises(InputError, match="--replace"):
        folders.make_key(site, replace=False)


def test_a_folder_without_a_policy_or_with_an_older_one_has_the_defaults(tmp_path):
    site = local(tmp_path / "fed", ["a"]).with_name("sites") / "a"
    written = (site / "site.yaml").read_text()
    older = written[: written.index("policy:")]
    rules = "{secure-sum: false, retries: 2, epsilon: null, budget: null, colluders: 0}"
    for text in written, older, f"{older}policy:\n", f"{older}policy: {rules}":
        (site / "site.yaml").write_text(text)
        node, worker = site_programs(site, read_site(site), "cpu")
        assert (read_site(site).policy, worker.command[-1]) == (Policy(), "")
        assert "peers=" in node.command[-1]
    (site / "site.yaml").write_text(f"{older}policy: {{wieghts: true}}")
    with pytest.raises(InputError, match=r"policy\.wieghts"):
        machines.start(site, {})


def test_only_the_installed_code_counts_as_installed(tmp_path):
    def bundle(**files):
        app = tmp_path / str(len(list(tmp_path.iterdir()))) / "fedsap"
        stage_app(app, files.pop("config", {}))
        for name, text in files.items():
            (app / name).write_text(text)
        return Bundle.read(build_fab_from_disk(app))

    assert bundle().is_installed
    assert bundle().digest == bundle(config={"rounds": "7"}).digest
    entry = (ROOT / "client_app.py").read_text()
    assert bundle(**{"server_app.py": "# No site runs this."}).is_installed
    for name, text in ("client_app.py", entry + "print()"), ("x.py", ""), ("fedsap_app/x.py", ""):
        changed = bundle(**{name: text})
        assert not changed.is_installed and changed.digest != bundle().digest
