"""Describing calls, and comparing them between ranks, in one process."""

import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import HashStore

from abreast.guard import compare
from abreast.guard.compare import SharedFingerprints, StoreFingerprints
from abreast.guard.heartbeat import agree_on_run_id
from abreast.guard.intercept import OPS
from abreast.guard.records import Call, from_json, to_json

seeded = settings(derandomize=True, deadline=None, database=None)
calls = st.builds(
    Call,
    op=st.sampled_from(["all_reduce", "broadcast"]),
    shape=st.sampled_from(["[]", "[1]", "[2]"]),
    reduce_op=st.sampled_from(["", "SUM"]),
    root=st.sampled_from([None, 0]),
    even_shape=st.sampled_from(["", "[2]", "[4]"]),
    label=st.sampled_from(["", "a 'b'\n"]),
    line=st.sampled_from(["/a/x.py:1", "/b/x.py:1", "/a/x.py:2"]),
    direct=st.booleans(),
)


def test_every_c10d_operator_of_this_torch_is_intercepted():
    names = {name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")}
    schemas = {name: getattr(torch.ops.c10d, name).default._schema for name in names}
    arguments = {name: {argument.name for argument in schema.arguments} for name, schema in schemas.items()}
    assert {name for name in names if "process_group" in arguments[name]} == set(OPS)
    assert all({op.tensors_arg, op.peer_arg or op.tensors_arg} <= arguments[name] for name, op in OPS.items())


@seeded
@given(calls, calls)
def test_fingerprints_conflict_exactly_when_calls_differ(a, b):
    difference = a.first_difference(b)
    assert difference == b.first_difference(a)
    assert a.fingerprint.conflicts(b.fingerprint, strict=True) == (difference is not None)
    assert a.fingerprint.conflicts(b.fingerprint, strict=False) == (difference not in (None, "line"))
    assert from_json(Call, to_json(a)) == a


@pytest.mark.parametrize("hosts", ["aaa", "aab", "abc"])
@seeded
@given(st.lists(st.integers(0, 2), max_size=60), st.integers(1, 12))
def test_every_rank_gets_the_first_fingerprint_and_each_host_asks_the_store_once(hosts, order, mismatched_seq):
    store, seqs, first, requests, shared = HashStore(), [0, 0, 0], {}, [], []
    stored = [StoreFingerprints(store) for _ in hosts]

    def ask_store(comm, seq, ours):
        requests.append((hosts[rank], seq))
        return stored[rank].get_or_set(comm, seq, ours)

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        for rank, host in enumerate(hosts):
            patch.setattr(compare, "SHM_DIR", Path(folder, host))
            compare.SHM_DIR.mkdir(exist_ok=True)
            shared.append(SharedFingerprints("run", rank, 3))
        patch.setattr(compare, "SLOTS", 4)
        for rank in order:
            if seqs[rank] - min(seqs) < compare.SLOTS:
                seqs[rank] = seq = seqs[rank] + 1
                ours = Call("all_reduce", shape=f"[{seq}, {rank if seq == mismatched_seq else 0}]").fingerprint
                assert shared[rank].get_or_set("world", seq, ours, ask_store) == first.setdefault(seq, ours)
        assert hosts != "aaa" or not [*requests, *compare.SHM_DIR.iterdir()]
    assert len(requests) == len(set(requests))
    assert store.num_keys() <= 4


def test_asking_the_store_twice_changes_nothing():
    store, barrier, broadcast = HashStore(), Call("barrier").fingerprint, Call("broadcast").fingerprint
    first, second = StoreFingerprints(store), StoreFingerprints(store)
    assert first.get_or_set("world", 1, barrier) == barrier
    assert [second.get_or_set("world", 1, broadcast) for _ in range(2)] == [barrier, barrier]


def test_ranks_agree_on_a_new_run_id_even_if_the_last_attempt_died_half_joined(monkeypatch):
    store = HashStore()
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")
    old = agree_on_run_id(store, 0)
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert agree_on_run_id(store, 1) == agree_on_run_id(store, 0) != old
