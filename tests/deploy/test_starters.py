"""The compose files as Docker Compose reads them, and the units as systemd does."""

import json
import re
import shutil
import subprocess

import pytest

from fedsap_app.common.machine import free_port
from fedsap_app.deploy import folders
from fedsap_app.deploy.folders import UNIT, plain_name, write_unit
from tests.commands import FEDSAP
from tests.support import ROOT


def compose_config(folder, *options):
    for program in ["docker", "compose"], ["docker-compose"]:
        if shutil.which(program[0]):
            version = subprocess.run(
                [*program, "version", "--short"], capture_output=True, text=True
            )
            if version.returncode == 0 and not version.stdout.startswith("1."):
                command = [*program, *options, "config", "--format", "json"]
                return json.loads(subprocess.check_output(command, cwd=folder))
    pytest.skip("needs Docker Compose 2 or newer")


def configured(folder, *lines):
    with (folder / ".env").open("a") as file:
        file.writelines(f"{line}\n" for line in ("FEDSAP_USER=1000:1000", *lines))
    return compose_config(folder)


def test_compose_needs_only_the_folders_own_env_file(tmp_path):
    folders.init("fl.example.org", ["a", "北京"], tmp_path / "fed", 8443, 9093, [])
    server = configured(tmp_path / "fed/server")["services"]["server"]
    assert (server["network_mode"], "ports" in server) == ("host", False)
    site = configured(tmp_path / "fed/sites/a", "FEDSAP_DATA=/srv/images")["services"]["site"]
    assert site["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert "ports" not in site
    folder, on_cpu = tmp_path / "fed/sites/北京", "COMPOSE_FILE=compose.yaml:compose.cpu.yaml"
    project = configured(folder, "FEDSAP_DATA=../images", "FEDSAP_TABLE=labels.csv", on_cpu)
    other = project["services"]["site"]
    assert re.fullmatch("fedsap-site-[0-9a-f]{8}", project["name"])
    assert (other["volumes"][1]["type"], other["volumes"][1]["source"]) == (
        "bind",
        str(folder.parent / "images"),
    )
    assert (other["command"][-1], "deploy" in other) == ("/data/labels.csv", False)
    demo = compose_config(ROOT / "docker", "--file=compose.demo.yaml")["services"]
    for service in server, site, other, demo["server"], demo["a"], demo["b"]:
        assert service["command"][:2] == ["sh", "/machine/start.sh"]
        assert service["restart"] == "unless-stopped"


def test_the_images_have_no_default_place_in_the_writable_folder(tmp_path):
    folders.init("localhost", ["a"], tmp_path / "fed", 8443, 9093, [])
    assert "FEDSAP_DATA=\n" in (tmp_path / "fed/sites/a/.env").read_text()
    with pytest.raises(subprocess.CalledProcessError):
        configured(tmp_path / "fed/sites/a")


def test_a_read_only_mount_of_a_folder_in_the_sites_own_is_refused(tmp_path):
    folders.init("localhost", ["a"], tmp_path / "fed", free_port(), free_port(), [])
    site, mounted = tmp_path / "fed/sites/a", tmp_path / "mounted"
    for folder in site / "data", tmp_path / "elsewhere", mounted:
        folder.mkdir()
    if subprocess.run(
        ["unshare", "-rm", "mount", "--bind", site, mounted], capture_output=True
    ).returncode:
        pytest.skip("needs a mount namespace")
    script = 'mount --bind "$1" "$2" && mount -o remount,bind,ro "$2" && shift 2 && "$@"'
    for source in site / "data", tmp_path / "elsewhere":
        check = [*FEDSAP, "deploy", "check", site, "--data", mounted]
        command = ["unshare", "-rm", "sh", "-c", script, "sh", source, mounted, *check]
        said = subprocess.run(command, capture_output=True, text=True).stdout
        assert ("can be written as" in said) == (source == site / "data"), said


def test_a_unit_keeps_the_shells_proxy_where_others_cannot_read_it(tmp_path, monkeypatch):
    monkeypatch.setenv("https_proxy", 'http://me:pa"$s@proxy.test:3128')
    write_unit(tmp_path, "a", {})
    unit, variables = (tmp_path / UNIT).read_text(), tmp_path / "proxy.env"
    assert f"\nEnvironmentFile={variables}\n" in unit and "proxy.test" not in unit
    assert r'https_proxy="http://me:pa\"\$s@proxy.test:3128"' in variables.read_text()
    assert not variables.stat().st_mode & 0o077


def test_no_two_sites_share_a_service_name():
    names = [None, "server", "north", "North", "a b", "a-b", "北京", "上海"]
    assert len(set(map(plain_name, names))) == len(names)
    assert plain_name("north") == "fedsap-site-north"


def test_a_unit_keeps_paths_as_text(tmp_path):
    commands = write_unit(tmp_path, "a", {"data": '/srv/100% "$real"'})
    assert "enable --now fedsap-site-a.service" in commands
    unit = (tmp_path / UNIT).read_text()
    assert r'"--data" "/srv/100%% \"$$real\""' in unit
    assert "Restart=always" in unit
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd to read the unit")
    done = subprocess.run(["systemd-analyze", "verify", tmp_path / UNIT], capture_output=True)
    assert (done.returncode, UNIT.encode() in done.stderr) == (0, False)
