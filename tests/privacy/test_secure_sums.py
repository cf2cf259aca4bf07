"""Secure sums give the plain result, and the server sees nothing else."""

import hashlib
import json

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from flwr.app import Error, Message
from scipy.stats import chisquare

import fedsap_app
from fedsap_app import InputError, RunError, load_settings
from fedsap_app.config.registry import METHODS, traits_of
from fedsap_app.federation.messages import arrays_of, header, to_record, to_tensors
from fedsap_app.privacy.cohort import MaskKey
from fedsap_app.privacy.secure_sum import (
    add_masked,
    announce_key,
    masked,
    seal_key,
    summands,
    to_fixed_point,
)
from fedsap_app.prototypes.bank import Pooled
from tests.privacy.sites import allowing
from tests.support import (
    LENIENT,
    FaultyGrid,
    checkpoint,
    close,
    models,
    needs,
    small_run,
)

SECURE = {"privacy.secure-sum": True}
ALICE = "77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a"
BOB_PUBLIC = "de9edb7d7b7dc1b4d35b61c2ece435373f8343c85b78674dadfc7e146f882b4f"
SHARED = "4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742"
SUMMABLE = [method for method in METHODS if traits_of(method).summable]


@pytest.fixture
def nodes(nodes):
    return allowing(nodes, LENIENT)


@pytest.mark.parametrize("method", SUMMABLE)
def test_the_models_are_those_without(tmp_path, method):
    run = {"method": method, "clients": 3, "rounds": 1, "data.shots": 5, "data.spread": 1}
    run |= needs(method) | {"alone": False, "data.common-per-class": 5}
    plain, secure = small_run(tmp_path / "a", run), small_run(tmp_path / "b", run | SECURE)
    assert close(models(plain.folder), models(secure.folder), 0.01)
    assert plain.summary["accuracy"] == secure.summary["accuracy"]
    assert secure.summary["privacy"]["secure_sum"]


def test_the_bank_keeps_the_means_of_clients_that_sit_out_also_after_a_resume(tmp_path):
    run = {"participation": 0.5, "rounds": 4, "fedsap.start": 0, "fedsap.end": 4}
    plain = checkpoint(small_run(tmp_path / "plain", run).folder)
    small_run(tmp_path / "secure", run | SECURE | {"rounds": 2})
    secure = checkpoint(fedsap_app.resume(tmp_path / "secure", ["rounds=4"], quiet=True).folder)
    torch.testing.assert_close(secure["prototypes"], plain["prototypes"], atol=1e-3, rtol=0)


def test_a_tuned_run_that_is_extended_counts_each_holder_once(tmp_path):
    run = needs("fedsap-tuned") | SECURE | {"method": "fedsap-tuned", "rounds": 4, "alone": False}
    folder = small_run(tmp_path / "run", run | {"clients": 2, "data.shots": 4}).folder
    holders = checkpoint(folder)["total/latest/weight"].clone()
    fedsap_app.resume(folder, ["rounds=7"], quiet=True)
    assert torch.equal(checkpoint(folder)["total/latest/weight"], holders)


def test_an_upload_looks_uniform_and_its_masks_are_never_the_same(nodes, tmp_path):
    seen = []

    def watch(grid, site, server_round, message):
        seen.append(reply := grid.deliver(message))
        return [reply]

    FaultyGrid(nodes, watch).serve(tmp_path / "run", SECURE | {"method": "fedavg", "rounds": 2})
    uploads = [to_tensors(arrays_of(reply)) for reply in seen if arrays_of(reply)]
    assert [list(upload) for upload in uploads] == [["masked"]] * 6
    first, second = (uploads[n]["masked"].numpy() for n in (0, 3))
    for values in first, second - first:
        for byte in values.view(np.uint8).reshape(-1, 8).T:
            assert chisquare(np.bincount(byte, minlength=256)).pvalue > 1e-9
    profile = json.loads(header(seen[0], "body"))["profile"]
    assert (profile["counts"], profile["train_images"]) == ({}, 0)


def losing_c(grid, site, server_round, message):
    if (site, server_round) == ("c", 2):
        grid.deliver(message)
        return [Message(Error(2, "it died"), reply_to=message)]


def test_a_site_that_drops_out_costs_a_retry_and_no_wrong_sum(nodes, tmp_path):
    plain = FaultyGrid(nodes, losing_c).serve(tmp_path / "plain")
    grid = FaultyGrid(nodes, losing_c)
    secure = grid.serve(tmp_path / "secure", SECURE)
    tasks = [(site, json.loads(header(m, "body"))) for site, n, m in grid.log if n == 2]
    asked = [(site, task["cohort"]) for site, task in tasks if "cohort" in task]
    assert [(site, list(cohort["keys"])) for site, cohort in asked[3:]] == [
        (s, ["a", "b"]) for s in "ab"
    ]
    assert asked[0][1]["attempt"] != asked[3][1]["attempt"]
    banks = (checkpoint(folder)["prototypes"] for folder in (plain, secure))
    torch.testing.assert_close(*banks, atol=1e-3, rtol=0)


def test_a_site_can_refuse_the_retry(nodes, tmp_path):
    nodes[0]["policy"] = json.dumps(LENIENT | {"smallest-cohort": 3})
    with pytest.raises(RunError, match="by the rule smallest-cohort"):
        FaultyGrid(nodes, losing_c).serve(tmp_path / "run", SECURE)


def test_masks_come_from_the_sites_secrets_and_the_context():
    def mask(context="x", a=1, b=2):
        private = {
            n: X25519PrivateKey.from_private_bytes(bytes([k]) * 32) for n, k in (("a", a), ("b", b))
        }
        keys = {name: announce_key(key, name, "run", None) for name, key in private.items()}
        both = [masked(torch.zeros(8).long(), n, private[n], keys, context) for n in "ab"]
        assert not add_masked(both).any()
        return *both[0].tolist(), seal_key(private["a"], context)

    assert mask() == mask()
    assert len({value for each in (mask(), mask("y"), mask(a=3)) for value in each}) == 27
    assert set(mask()[:8]).isdisjoint(mask(b=3))
    # RFC 7748's two parties, so that what is public cannot have taken the secret's place.
    ours = X25519PrivateKey.from_private_bytes(bytes.fromhex(ALICE))
    keys = {"b": MaskKey(public=BOB_PUBLIC, signature="")}
    key = HKDF(SHA256(), 32, None, hashlib.sha256(b"x").digest()).derive(bytes.fromhex(SHARED))
    stream = Cipher(ChaCha20(key, bytes(16)), None).encryptor().update(bytes(16))
    assert masked(torch.zeros(2).long(), "a", ours, keys, "x").numpy().tobytes() == stream


def test_a_task_that_comes_again_gets_the_same_bytes_whatever_else_it_says(nodes, tmp_path):
    pairs = []

    def replay(grid, site, server_round, message):
        if (site, server_round) == ("a", 2) and arrays_of(message):
            first = grid.deliver(message)
            bank = to_tensors(arrays_of(message))
            message.content["arrays"] = to_record(bank | {"prototypes": -bank["prototypes"]})
            pairs.append(
                [to_tensors(arrays_of(r))["masked"] for r in (first, grid.deliver(message))]
            )
            return [first]

    FaultyGrid(nodes, replay).serve(tmp_path / "run", SECURE)
    assert torch.equal(*pairs[0])


def test_a_site_that_is_told_other_settings_spoils_the_masks_and_stops_the_run(nodes, tmp_path):
    """With this minimum at all sites but one, the total would be that site's upload."""

    def mislead(grid, site, server_round, message):
        task = json.loads(header(message, "body"))
        task["settings"]["data"]["share-minimum"] = 3 if site == "a" else 10**6
        message.content["config"]["body"] = json.dumps(task)

    with pytest.raises(RunError, match="do not cancel"):
        FaultyGrid(nodes, mislead).serve(tmp_path / "run", SECURE)


def test_fixed_point_by_hand():
    terms = summands({"w": torch.tensor([0.5, -1.0])}, lambda _: Pooled.MEAN_BY_SIZE, size=3)
    fixed = {name: value.tolist() for name, value in to_fixed_point(terms, 2).items()}
    assert fixed == {"by-size/values/w": [3 * 2**29, -3 * 2**30], "by-size/weight": 3}
    with pytest.raises(OverflowError):
        to_fixed_point({"x": torch.tensor([2.0**31])}, 2)


class Median(fedsap_app.FedAvg):
    def aggregate(self, state, updates):
        return {k: torch.stack([u.tensors[k] for u in updates]).median(0).values for k in state}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        *(({"method": m}, "by itself") for m in ("fedtgp", "fedpac", "fedcmd", "fedmps", Median)),
        ({"fedsap.bank": "median"}, "bank=mean"),
        ({"clients": 1}, "two clients"),
    ],
)
def test_what_needs_single_uploads_refuses(overrides, expected):
    with pytest.raises(InputError, match=expected):
        fedsap_app.inspect(load_settings(None, SECURE | overrides))
