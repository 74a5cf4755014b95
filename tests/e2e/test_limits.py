"""Files that ask for more than any checkpoint needs, under a cap on memory and processor time."""

import io
import json
import os
import resource
import struct
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

from checkpoints import load
from command import ckavg, refused, run
from formats import write_shards
from layouts import write_hdf5, write_speechbrain
from pytrees import write_orbax

MIB = 2**20


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (3072 * MIB,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60,) * 2)


def refusal(*args):
    done = run(*args, "-o", "out", "--json", preexec_fn=cap)
    assert done.returncode == 1, done.stderr
    assert not os.path.exists("out")
    error = json.loads(done.stdout)["error"]
    assert "'bomb" in error["message"] and len(error["message"]) < 400
    return error


def write_zip(edit):
    """A saved scalar whose pickle is changed. `edit` gets the opcodes that build the tensor."""
    torch.save(torch.tensor(1.0), saved := io.BytesIO())
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile("bomb", "w") as new:
        for name in old.namelist():
            data = old.read(name)
            data = b"\x80\x02" + edit(data[2:-1]) + b"." if name.endswith("data.pkl") else data
            new.writestr(name, data, zipfile.ZIP_DEFLATED, compresslevel=1)


def pickled(edit):
    return lambda: write_zip(edit)


def text(word):
    return b"X" + struct.pack("<I", len(word)) + word


def claiming(stored, inflated):
    """The directory's first entry, the pickle's, has these sizes."""

    def write():
        write_zip(lambda tensor: os.urandom(3 * MIB))
        data = bytearray(Path("bomb").read_bytes())
        (directory,) = struct.unpack_from("<I", data, len(data) - 6)
        struct.pack_into("<II", data, directory + 20, stored, inflated)
        Path("bomb").write_bytes(data)

    return write


def sparse(path, start, size):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(start)
    os.truncate(path, size)


def endless_legacy_pickle():
    torch.save({}, saved := io.BytesIO(), _use_new_zipfile_serialization=False)
    magic = saved.getvalue()[:15]
    sparse("bomb", magic + b"\x80\x04\x8e" + struct.pack("<Q", 2500 * MIB), 2600 * MIB)


def many_members():
    torch.save({}, "bomb")
    data = bytearray(Path("bomb").read_bytes())
    struct.pack_into("<Q", data, data.rindex(b"PK\x06\x06") + 32, 2**40)
    Path("bomb").write_bytes(data)


def with_header(header):
    return lambda: Path("bomb").write_bytes(struct.pack("<Q", len(header())) + header() + b"x")


def huge_shard_index():
    write_shards({"a": torch.ones(1), "b": torch.ones(1)}, "bomb")
    os.truncate("bomb/model.safetensors.index.json", 300 * MIB)


def doubling(tensor):
    """Tuples that each hold the last one twice, so 2^60 paths lead to the tensor."""
    return tensor + b"q\xff" + b"h\xff\x86q\xff" * 60


def wrappers_of_one_large_list(tensor):
    shared = b"](" + b"N" * 100_000 + b"e\x85q\xff0"
    wrapper = b"ctorch._utils\n_rebuild_wrapper_subclass\nq\xfe0"
    return shared + wrapper + b"](" + b"h\xfeh\xffR" * 100_000 + b"e"


def one_large_object_everywhere(tensor):
    large = b"cm\nC\n)\x81q\xff}(" + b"NN" * 300_000 + b"ub0"
    return large + b"](" + b"h\xff" * 100_000 + b"e"


def one_long_key_everywhere(tensor):
    key = text(b"k" * MIB) + b"q\xfe0" + tensor + b"q\xff0"
    return key + b"}(" + b"h\xfeh\xff" * 100_000 + b"u"


RANK_65 = {"w": {"dtype": "U8", "shape": [1] * 65, "data_offsets": [0, 1]}}


def with_notes(notes):
    return lambda: write_speechbrain({"w": torch.ones(2)}, "bomb", notes)


def deep_hdf5():
    write_hdf5({"a/" * 200 + "w": torch.ones(2)}, "bomb")


def long_numpy_header():
    with zipfile.ZipFile("bomb", "w") as archive:
        archive.writestr("w.npy", b"\x93NUMPY\x02\x00" + struct.pack("<I", MIB) + b" " * MIB)


def long_name_in_tar():
    with tarfile.open("bomb", "w") as archive:
        archive.addfile(tarfile.TarInfo("model_config.yaml"))
        archive.addfile(tarfile.TarInfo("x" * MIB))


def orbax_with(chunk=None, **fields):
    def write():
        write_orbax({"w": torch.ones(4)}, "bomb", cuts=1, ocdbt=False)
        described = Path("bomb/default/w/.zarray")
        described.write_text(json.dumps({**json.loads(described.read_text()), **fields}))
        if chunk:
            Path("bomb/default/w/0").write_bytes(chunk)

    return write


BOMBS = {
    "2 million tensors or records in a file": [
        many_members,
        orbax_with(shape=[2**40], chunks=[1]),
        lambda: Path("bomb").write_bytes(b"\x81\xa1w\xdd\xff\xff\xff\xff" + b"\0" * 3 * MIB),
        pickled(lambda tensor: b"(" + tensor + b"2" * 2_000_001 + b"t"),
    ],
    "64 dimensions in a tensor": [with_header(lambda: json.dumps(RANK_65).encode())],
    "512 MiB of names and of paths to them": [
        pickled(doubling),
        pickled(wrappers_of_one_large_list),
        pickled(one_large_object_everywhere),
        pickled(one_long_key_everywhere),
    ],
    "2 GiB for a pickle": [claiming(3 * MIB, 2049 * MIB), endless_legacy_pickle],
    "1 GiB for a pickle's objects": [
        pickled(lambda tensor: b"N" * 60 * MIB),
        pickled(lambda tensor: b"(" * 200 * MIB),
        pickled(lambda tensor: b"]" + b"2a" * 60 * MIB),
    ],
    "2,000 levels in a pickle": [
        pickled(lambda tensor: tensor + b"\x85" * MIB),
        pickled(lambda tensor: b"}(" + text(b"w") + tensor + b"NN" + b"\x85" * MIB + b"u"),
    ],
    "100 MB for a safetensors header": [
        lambda: sparse("bomb", struct.pack("<Q", 10**9) + b"{", 2 * 10**9)
    ],
    "256 MiB for an index, a directory or a side file": [huge_shard_index],
    "20 million values in JSON": [with_header(lambda: b'{"w":[' + b"0," * 21_000_000 + b"0]}")],
    "200 levels in JSON": [with_header(lambda: b'{"w":' + b"[" * MIB)],
    "16 MiB for a YAML file": [with_notes("a: " + "b" * 17 * MIB)],
    "100 levels in YAML or HDF5": [with_notes("[" * MIB), deep_hdf5],
    "64 KiB for a NumPy header or a name in a tar": [long_numpy_header, long_name_in_tar],
    "100,000 ranks": [lambda: sparse("bomb/model_world_size_999999999_rank_0.pt", b"", 1)],
    "1,032 inflated bytes for each stored one": [claiming(1000, 1000 * MIB)],
    "32,768 bytes for each stored one under zstd": [orbax_with(shape=[2**40], chunks=[2**40])],
    # The header of a frame that asks for a window of 1 GiB.
    "128 MiB for a window of zstd": [orbax_with(b"\x28\xb5\x2f\xfd\x00\xa0" + bytes(20))],
    "100 levels in a tree of JAX's": [lambda: Path("bomb").write_bytes(b"\x81\xa1w" * MIB)],
}


@pytest.mark.parametrize(
    ("limit", "write"), [(limit, write) for limit, ways in BOMBS.items() for write in ways]
)
def test_past_a_limit_the_refusal_names_it(limit, write):
    write()
    error = refusal("bomb", "--dtype", "float16")
    assert f"the limit of {limit}." in error["message"] and error["kind"] == "unsupported"


def test_a_pattern_that_backtracks_without_end_is_refused():
    torch.save({"a" * 60 + "!": torch.ones(1), "w": torch.ones(1)}, "model.pt")
    message = refused("model.pt", "--exclude", "(a+)+$", "-o", "out", kind="unsupported")
    assert "the limit of 10 million steps in matching a regular expression" in message


def test_tensorflows_files_are_limited():
    sparse("bomb/model.ckpt-1.index", b"", 300 * MIB)
    assert "256 MiB for an index" in refusal("bomb/model.ckpt-1")["message"]
    sparse("bomb/checkpoint", b"", 40 * MIB)
    assert "32 MiB for an object graph or a state file" in refusal("--model_dir", "bomb")["message"]


@pytest.mark.parametrize(
    ("sizes", "said"),
    [((3 * MIB, 1000), "does not decompress"), ((4 * MIB, 4 * MIB), "members claim")],
)
def test_a_zip_cannot_inflate_to_more_than_it_says(sizes, said):
    claiming(*sizes)()
    assert said in refusal("bomb")["message"]


def test_a_view_larger_than_any_disk_is_refused_before_it_is_computed():
    torch.save({"w": torch.ones(1).expand(2**25, 2**25)}, "view.pt")
    done = run("view.pt", "-o", "out", preexec_fn=cap)
    assert done.returncode == 1 and "cannot write 'out'" in done.stderr
    assert os.listdir() == ["view.pt"]


def test_a_large_real_checkpoint_is_within_the_same_cap():
    """The largest mixture of experts' count of tensors, a vocabulary and a sampler's state."""
    weights = torch.arange(140_000.0)
    model = {f"layers.{i // 2500}.mlp.experts.{i}.weight": w for i, w in enumerate(weights)}
    vocabulary = {f"word{i}": i for i in range(500_000)}
    torch.save({"model": model, "vocab": vocabulary, "order": [0] * 9_000_000}, "large.pt")
    result = ckavg("large.pt", "large.pt", "-o", "out.pt", "--no-fsync", preexec_fn=cap)
    assert result["tensors"]["averaged"] == len(model)
    found = load("out.pt")
    assert torch.equal(torch.stack([*found["model"].values()]), weights)
    assert found["vocab"] == vocabulary
