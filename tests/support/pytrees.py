"""Orbax's and Flax's formats for the tests that have torch and no JAX.

TensorStore and msgpack store the arrays, as they do for Orbax and Flax. The files around the arrays
are written here. tests/frameworks/test_jax*.py use the real Orbax and Flax. Each function imports
its libraries, because the trainers' environment imports this module and lacks them.
"""

import json
from pathlib import Path

import torch


def _to_numpy(tensor):
    import ml_dtypes

    name = str(tensor.dtype).removeprefix("torch.")
    data = tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy()
    return data.view(getattr(ml_dtypes, name, name)).reshape(tensor.shape)


def _from_bytes(shape, dtype, data):
    dtype = getattr(torch, dtype)
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.reshape(shape)


def _leaves(tree, keys=()):
    if not isinstance(tree, dict):
        return [(keys, tree)]
    return [leaf for key, child in tree.items() for leaf in _leaves(child, (*keys, key))]


def _stores(item, settings):
    """A function that opens an array of the item by its keys."""
    import tensorstore

    base, context = f"file://{Path(item).absolute()}/", tensorstore.Context({"file_io_sync": False})
    store = {"driver": "ocdbt", "base": base} if settings["use_ocdbt"] else base
    driver = "zarr3" if settings["use_zarr3"] else "zarr"

    def open_array(keys, more=None, **options):
        spec = {"driver": driver, "kvstore": store, "path": ".".join(keys), **(more or {})}
        return tensorstore.open(spec, context=context, **options).result()

    return open_array


def write_orbax(tree, path, cuts=2, zarr3=False, ocdbt=True):
    """Each axis of each array is cut into `cuts` chunks, the last of which may be padded."""
    import tensorstore

    item = Path(path, "default")
    item.mkdir(parents=True)
    settings = {
        "use_ocdbt": ocdbt,
        "use_zarr3": zarr3,
        "store_array_data_equal_to_fill_value": True,
    }
    open_array, described = _stores(item, settings), {}
    transaction = tensorstore.Transaction(atomic=ocdbt)
    for keys, tensor in _leaves(tree):
        array = _to_numpy(tensor)
        chunks = [max(1, -(-size // cuts)) for size in array.shape]
        metadata = {"chunks": chunks, "compressor": {"id": "zstd", "level": 1}}
        if zarr3:
            sharding = {"chunk_shape": chunks, "codecs": [{"name": "bytes"}, {"name": "zstd"}]}
            metadata = {
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
                "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            }
        more = {"metadata": metadata, "store_data_equal_to_fill_value": True}
        options = {"create": True, "dtype": array.dtype, "shape": array.shape}
        open_array(keys, more, transaction=transaction, **options).write(array).result()
        described[str(keys)] = {
            "key_metadata": [{"key": key, "key_type": 2} for key in keys],
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
    transaction.commit_sync()
    (item / "_METADATA").write_text(json.dumps({"tree_metadata": described, **settings}))
    Path(path, "_CHECKPOINT_METADATA").write_text('{"item_handlers": {"default": "PyTree"}}')
    Path(path, "commit_success.txt").write_text("done")
    return path


def read_orbax(path):
    settings, tree = json.loads(Path(path, "default/_METADATA").read_text()), {}
    open_array = _stores(Path(path, "default"), settings)
    for leaf in settings["tree_metadata"].values():
        *outer, last = keys = [key["key"] for key in leaf["key_metadata"]]
        array, node = open_array(keys).read().result(), tree
        for key in outer:
            node = node.setdefault(key, {})
        node[last] = _from_bytes(array.shape, array.dtype.name, array.tobytes())
    return tree


def write_flax(tree, path, chunk=None):
    """Flax cuts an array of over 1 GiB into chunks. Here that is one of over `chunk` elements."""
    import msgpack

    def numbered(items):
        return {str(index): item for index, item in enumerate(items)}

    def encode(tensor):
        if chunk and tensor.numel() > chunk:
            chunks = numbered(tensor.flatten().split(chunk))
            return {
                "__msgpack_chunked_array__": True,
                "shape": numbered(tensor.shape),
                "chunks": chunks,
            }
        array = _to_numpy(tensor)
        return msgpack.ExtType(1, msgpack.packb((array.shape, array.dtype.name, array.tobytes())))

    Path(path).write_bytes(msgpack.packb(tree, default=encode))
    return path


def read_flax(path):
    import msgpack

    def join_chunks(node):
        if "__msgpack_chunked_array__" not in node:
            return node
        parts = [part.view(torch.uint8) for part in node["chunks"].values()]
        return torch.cat(parts).view(node["chunks"]["0"].dtype).reshape([*node["shape"].values()])

    def decode(code, payload):
        return _from_bytes(*msgpack.unpackb(payload))

    return msgpack.unpackb(Path(path).read_bytes(), ext_hook=decode, object_hook=join_chunks)
