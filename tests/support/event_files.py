"""Writes TensorBoard's event files, for tests that cannot install TensorBoard.

tests/frameworks/ has the real writers' files.
"""

import struct


def _crc_table():
    table = []
    for byte in range(256):
        for _ in range(8):
            byte = byte >> 1 ^ 0x82F63B78 * (byte & 1)
        table.append(byte)
    return table


CRC_TABLE = _crc_table()


def masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ CRC_TABLE[(crc ^ byte) & 255]
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, data):
    return bytes([number << 3 | 2]) + varint(len(data)) + data


def record(step, time, body):
    event = struct.pack("<Bd", 0x09, time) + b"\x10" + varint(step) + body
    length = struct.pack("<Q", len(event))
    return length + masked_crc(length) + event + masked_crc(event)


def scalar(tag, step, value, time=0.0):
    simple = field(1, tag.encode()) + struct.pack("<Bf", 0x15, value)
    return record(step, time, field(5, field(1, simple)))


def restart(step, time):
    return record(step, time, field(7, b"\x08\x01"))
