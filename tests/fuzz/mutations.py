"""Small random changes to bytes, arrays, JSON and any protobuf message."""

import contextlib
import math

import ml_dtypes
import numpy as np

_LARGE = (64, 255, 1000, 2**31 - 1, -(2**31), 2**32, 2**62, 2**63 - 1, -(2**63))
_FLOATS = (0.0, -0.0, 0.5, 1.0, -1.0, 2.5, 1e-30, 1e30, math.inf, -math.inf, math.nan)
_WORDS = ("", "x", "a:1", "^a", "a:b:c", ":", "é\0", "%s{}", "SAME", "VALID", "EXPLICIT", "NCHW", "SAME_LOWER")
DTYPES = ("bool", "int8", "uint8", "int16", "int32", "int64", "uint64", "float16", "float32", "float64")
DTYPES += ("complex64", "str", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4)


def integer(rng, near=0):
    return rng.choice(_LARGE) if rng.random() < 0.1 else rng.choice([near - 1, near + 1, -1, 0, rng.randint(-4, 9)])


def real(rng):
    return rng.choice(_FLOATS)


def of_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at, source, count = rng.randint(0, len(data)), rng.randint(0, len(data)), rng.choice([1, 2, 8, 40])
        end, replacement = rng.choice(
            [
                *[(at + 1, bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1]))] * 4,
                *[(at + 1, bytes([rng.choice([0, 1, 127, 128, 255, *b'-09"{}:'])]))] * 2,
                (at + count, data[source : source + count]),
                (at, data[source : source + count]),
                (at + count, b""),
                (len(data), b""),
            ]
        )
        data[at:end] = replacement
    return bytes(data)


def of_array(rng, array):
    """Another shape, type or element."""
    array, shape = np.array(array), list(np.shape(array))
    action = rng.randrange(6)
    if action == 0 and array.dtype.kind in "biuf":
        array = array.astype(rng.choice(DTYPES))
        return array.astype(object) if array.dtype.kind == "U" else array
    if action == 1 and rng.random() < 0.5:
        return _resized(array, shape[: rng.randint(0, 2)])
    if action < 3 or not array.size or array.dtype.kind not in "biuf":
        at = rng.randint(0, len(shape))
        shape[at : at + rng.randint(0, 1)] = rng.choice([[], [0], [1], [rng.randint(2, 9)]])
        return _resized(array, shape)
    value = real(rng) if array.dtype.kind == "f" else integer(rng)
    array.flat[rng.randrange(array.size) if action < 5 else slice(None)] = np.array(value).astype(array.dtype)
    return array


def _resized(array, shape):
    """NumPy would fill up an empty array of strings with the number 0."""
    return np.resize(array if array.size or array.dtype != object else np.array("", object), shape)


def of_json(rng, item):
    if isinstance(item, dict | list) and item and rng.random() < 0.85:
        item, key = item.copy(), rng.choice(list(item) if isinstance(item, dict) else range(len(item)))
        if rng.random() < 0.1:
            del item[key]
        else:
            item[key] = of_json(rng, item[key])
        return item
    if type(item) is int and rng.random() < 0.8:
        return integer(rng, item)
    return rng.choice([None, [], {}, [item], [1] * 70, [0, 2**62], {"list": item}, real(rng), "F8_E5M2", "I8", "BOOL"])


def parts(message):
    """The message, and all that are inside it."""
    yield message
    for field, value in message.ListFields():
        if field.message_type and field.message_type.GetOptions().map_entry:
            items = [value[key] for key in sorted(value)]
        else:
            items = value if hasattr(value, "extend") else [value]
        for item in items if field.message_type else ():
            if hasattr(item, "ListFields"):
                yield from parts(item)


def of_message(rng, root):
    """Changes one field, in place. Texts come from the same field elsewhere, which is how edges move."""
    everything = list(parts(root))
    kind = rng.choice(sorted({part.DESCRIPTOR.name for part in everything}))
    kin = [part for part in everything if kind == part.DESCRIPTOR.name]
    message = rng.choice(kin)
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present if present and rng.random() < 0.85 else list(message.DESCRIPTOR.fields))
    value = getattr(message, field.name)
    with contextlib.suppress(ValueError, TypeError):  # protobuf refuses a number that its field cannot hold
        if rng.random() < 0.1:
            message.ClearField(field.name)
        elif hasattr(value, "extend"):
            _of_list(rng, field, value, [item for part in kin for item in getattr(part, field.name)])
        elif hasattr(value, "keys"):
            if value:
                del value[rng.choice(sorted(value))]
        elif field.message_type:
            value.SetInParent()
        else:
            setattr(message, field.name, _scalar(rng, field, value, [getattr(part, field.name) for part in kin]))


def _of_list(rng, field, items, others):
    at, action = rng.randrange(len(items) or 1), rng.randrange(4)
    if items and action == 0:
        del items[at]
    elif field.message_type:
        items.add().MergeFromString(rng.choice(others).SerializeToString() if others else b"")
    elif items and action > 1:
        items[at] = _scalar(rng, field, items[at], others)
    else:
        items.append(_scalar(rng, field, 1, others))


def _scalar(rng, field, old, others):
    if field.type == field.TYPE_STRING:
        return rng.choice(others if others and rng.random() < 0.7 else _WORDS)
    if field.type == field.TYPE_BYTES:
        return of_bytes(rng, old) if isinstance(old, bytes) and rng.random() < 0.6 else rng.choice(_WORDS).encode()
    if field.type == field.TYPE_BOOL:
        return not old
    if field.enum_type or field.name in ("data_type", "elem_type"):
        return rng.randrange(35)
    return real(rng) if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE) else integer(rng, old)
