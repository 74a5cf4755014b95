"""TensorFlow bundles for the tests that run without TensorFlow.

The real one wrote the inputs, which are in tests/fixtures/bundles under a digest of their values.
To add one, run its test with CKAVG_TENSORFLOW set to a Python that has TensorFlow. The reader here
is checked against the real one in tests/frameworks/test_tensorflow.py.
"""

import ctypes
import hashlib
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

from command import ROOT

DTYPES = {1: "float32", 2: "float64", 9: "int64", 10: "bool", 14: "bfloat16", 19: "float16"}

WRITE = """
import pickle, sys, numpy, tensorflow as tf
arrays = pickle.load(sys.stdin.buffer)
tensors = [
    numpy.frombuffer(data, tf.as_dtype(dtype).as_numpy_dtype).reshape(shape)
    for dtype, shape, data in arrays.values()
]
tf.raw_ops.SaveV2(
    prefix=sys.argv[1], tensor_names=[*arrays], shape_and_slices=[""] * len(arrays),
    tensors=[tf.constant(tensor) for tensor in tensors],
)
"""


def write_bundle(arrays, folder):
    """`arrays` has the dtype's name, the shape and the bytes of each."""
    digest = hashlib.sha256(repr(arrays).encode()).hexdigest()[:12]
    fixture = ROOT / "tests/fixtures/bundles" / digest
    if not fixture.exists():
        assert "CKAVG_TENSORFLOW" in os.environ, "no such bundle is committed"
        command = [os.environ["CKAVG_TENSORFLOW"], "-c", WRITE, fixture / "model.ckpt"]
        fixture.mkdir(parents=True)
        subprocess.run(command, input=pickle.dumps(arrays), check=True)
    shutil.copytree(fixture, folder)


class Bytes:
    def __init__(self, data):
        self.data = data

    def take(self, count):
        taken, self.data = self.data[:count], self.data[count:]
        return taken

    def number(self):
        (byte,) = self.take(1)
        return byte if byte < 128 else byte - 128 + (self.number() << 7)


def fields(message):
    found, rest = {}, Bytes(message)
    while rest.data:
        field, wire_type = divmod(rest.number(), 8)
        value = (
            rest.number() if wire_type == 0 else rest.take(4 if wire_type == 5 else rest.number())
        )
        found.setdefault(field, []).append(value)
    return found


def block_at(table, handle):
    offset, size = handle.number(), handle.number()
    restarts = int.from_bytes(table[offset + size - 4 : offset + size], "little")
    rest, key = Bytes(table[offset : offset + size - 4 - 4 * restarts]), b""
    while rest.data:
        shared, own, length = rest.number(), rest.number(), rest.number()
        key = key[:shared] + rest.take(own)
        yield key.decode(errors="replace"), rest.take(length)


def read_bundle(folder):
    """Gives what `write_bundle` takes, for a bundle of one data file and no slices."""
    (index,), (data,) = Path(folder).glob("*.index"), Path(folder).glob("*.data-*")
    table, data = index.read_bytes(), data.read_bytes()
    footer = Bytes(table[-48:])
    footer.number(), footer.number()  # The handle of the block of metadata.
    arrays = {}
    for _, handle in block_at(table, footer):
        for name, entry in block_at(table, Bytes(handle)):
            if name:
                entry = {2: [b""], 4: [0], 5: [0], **fields(entry)}
                shape = [fields(axis).get(1, [0])[0] for axis in fields(entry[2][0]).get(2, [])]
                arrays[name] = (DTYPES[entry[1][0]], shape, data[entry[4][0] :][: entry[5][0]])
    return arrays


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def with_trailer(block, compression):
    crc = 0xFFFFFFFF
    for byte in block + bytes([compression]):
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
    return block + bytes([compression]) + masked.to_bytes(4, "little")


def with_snappy(table):
    """The same index, with each of its blocks of data compressed by the Snappy library."""
    library = Path(sys.prefix, "lib/libsnappy.so.1")
    snappy = ctypes.CDLL(str(library) if library.exists() else library.name)
    footer = Bytes(table[-48:])
    footer.number(), footer.number()
    file, index = b"", b""
    for _, handle in block_at(table, footer):
        place = Bytes(handle)
        block = table[place.number() :][: place.number()]
        size = ctypes.c_size_t(2 * len(block) + 64)
        packed = ctypes.create_string_buffer(size.value)
        assert not snappy.snappy_compress(
            block, ctypes.c_size_t(len(block)), packed, ctypes.byref(size)
        )
        key = [name for name, _ in block_at(table, Bytes(handle))][-1].encode()
        place = varint(len(file)) + varint(size.value)
        index += b"\0" + varint(len(key)) + varint(len(place)) + key + place
        file += with_trailer(packed.raw[: size.value], 1)
    handles, one_restart = b"", bytes(4) + (1).to_bytes(4, "little")
    for block in one_restart, index + one_restart:
        handles += varint(len(file)) + varint(len(block))
        file += with_trailer(block, 0)
    return file + handles.ljust(40, b"\0") + table[-8:]
