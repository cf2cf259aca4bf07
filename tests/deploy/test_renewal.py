import pytest

from fedsap_app import InputError
from fedsap_app.deploy.checks import check_server, read_certificate
from fedsap_app.deploy.credentials import hosts_of
from fedsap_app.deploy.folders import move_site, renew_server
from fedsap_app.deploy.layout import read_machine, read_site
from tests.deploy.machines import init


def faults(server):
    found = check_server(server, read_machine(server, {}), True)
    return [finding.topic for finding in found if finding.is_fatal]


def test_the_sites_trust_a_renewed_certificate_under_each_of_its_names(tmp_path):
    server, site = init(tmp_path / "fed", ["a"], "old.test"), tmp_path / "fed/sites/a"
    before = {name: (server / name).read_bytes() for name in ("server.key", "ca.crt")}
    assert "need nothing" in renew_server(server, None, False)
    assert (server / "server.key").read_bytes() != before["server.key"]
    renew_server(server, "new.test", False)
    renew_server(server, None, False)
    assert {"old.test", "new.test"} < set(hosts_of(read_certificate(server / "server.crt")))
    assert (site / "ca.crt").read_bytes() == (server / "ca.crt").read_bytes() == before["ca.crt"]
    assert read_site(site).server.startswith("new.test:")
    assert read_machine(server, {}).listen == "127.0.0.1"
    assert not faults(server)


def test_a_folder_without_its_authoritys_key_needs_a_new_authority(tmp_path):
    server, site = init(tmp_path / "fed", ["a"]), tmp_path / "fed/sites/a"
    (server / "ca.key").replace(server / "server.key")
    assert faults(server) == ["certificate", "gateway"]
    with pytest.raises(InputError, match="--new-authority"):
        renew_server(server, None, False)
    assert "every site" in renew_server(server, None, True)
    assert (site / "ca.crt").read_bytes() == (server / "ca.crt").read_bytes()
    assert not faults(server)


def test_a_new_host_changes_one_line_of_a_file_as_windows_saves_it(tmp_path):
    text = "\ufeffserver: old.test:8443  # Ask IT.\r\nsite: a\r\n"
    (tmp_path / "site.yaml").write_bytes(text.encode())
    move_site(tmp_path, "2001:db8::1")
    assert read_site(tmp_path).server == "[2001:db8::1]:8443"
    assert (tmp_path / "site.yaml").read_bytes().endswith(b"  # Ask IT.\r\nsite: a\r\n")
    with pytest.raises(InputError, match="name or address alone"):
        move_site(tmp_path, "x\npolicy: null")
