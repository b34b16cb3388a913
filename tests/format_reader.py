"""A reader of format 1 that follows docs/format.md, and shares no code with shardify."""

import ast
import hashlib
import json
import struct
import zlib
from pathlib import Path

import numpy as np

SPLITS = ["train", "val", "test", "gap"]
VALUE_TYPES = {1: "<u2", 2: "<i2", 3: "<u4", 4: "<i4", 5: "<f4", 6: "<i8", 7: "<f8"}


def read_manifest(folder):
    data = Path(folder, "manifest.json").read_bytes()
    manifest = json.loads(data)
    assert (manifest["format"], manifest["version"]) == ("shardify", 1)
    assert hashlib.sha256(data.split(b"\n", 1)[1]).hexdigest() == manifest["sha256"]
    return manifest


def read_file(folder, file):
    data = Path(folder, file["url"]).read_bytes()
    assert (len(data), zlib.crc32(data)) == (file["filesize"], file["crc32"])
    return data


def read_entries(folder, file, layout):
    data, size = read_file(folder, file), struct.calcsize(layout) + 4
    entries = []
    for number in range(len(data) // size):
        entry = data[number * size : (number + 1) * size]
        seed = (zlib.crc32(file["url"].encode()) + number) % 2**32
        assert zlib.crc32(entry[:-4], seed) == int.from_bytes(entry[-4:], "little")
        entries.append(struct.unpack(layout, entry[:-4]))
    return entries


def decode_row(row):
    n, *overflow, code, layout, bits = struct.unpack_from("<I4HBBH", row)
    at = 16

    def take(dtype, count):
        nonlocal at
        array = np.frombuffer(row, dtype, count, at)
        at += array.nbytes
        return array

    def restored(numbers, escapes, high, step, extras, patches):
        numbers[escapes] = 256 * high + take("u1", extras).astype(np.int64)
        for place, higher in take("<u2", 2 * patches).reshape(-1, 2).tolist():
            numbers[place] += step * higher
        return numbers

    if layout == 0:
        gaps, counts = np.divmod(take("u1", n).astype(np.int64), 2**bits)
        long = gaps >= (256 >> bits) - 4
        columns = np.cumsum(restored(gaps, long, gaps[long] % 4, 1024, *overflow[:2]) + 1) - 1
    else:
        columns = take("<u4", n)
    if code == 0:
        values = restored(counts + 1, counts == 2**bits - 1, 0, 256, *overflow[2:])
    else:
        values = take(VALUE_TYPES[code], n)
    assert at == len(row)
    return columns, values


def decode_npy(data):
    assert data[:8] == b"\x93NUMPY\x01\x00"
    end = 10 + int.from_bytes(data[8:10], "little")
    header = ast.literal_eval(data[10:end].decode())
    assert end == max(128, -(-(66 + 12 * len(header["shape"])) // 64) * 64)
    assert header["fortran_order"] is False
    return np.frombuffer(data[end:], header["descr"]).reshape(header["shape"])


def members_of(data, row):
    members, at = {}, 0
    while at < len(data):
        key, extension = data[at : at + 100].rstrip(b"\0").decode().split(".", 1)
        assert key == f"{row:012d}"
        size = int(data[at + 124 : at + 135], 8)
        members[extension] = data[at + 512 : at + 512 + size]
        at += 512 + -(-size // 512) * 512
    return members


def sections_of(data):
    sections, at = {}, 4
    while at < len(data):
        start = at + 1 + data[at] + 4
        name, size = data[at + 1 : start - 4].decode(), data[start - 4 : start]
        at = start + int.from_bytes(size, "little")
        sections[name] = data[start:at]
    return int.from_bytes(data[:4], "little", signed=True), sections


def bytes_names(field):
    return [f"{field['stem']}.{name}" if field["stem"] else name for name in field["extensions"]]


def decode_sample(members, manifest, part):
    """The label and the fields, with sparse rows made dense, and the JSON of a plain sample."""
    fields, about = manifest["fields"], None
    if part["encoding"] == "packed":
        label, members = sections_of(members["packed"])
    else:
        taken = {name.lower() for field in fields for name in bytes_names(field)}
        own = []
        for name in ("cls", "json"):
            while name in taken:
                name = f"shardify.{name}"
            own.append(json.loads(members[name]))
        label, about = own
    sample = {"label": label}
    for field in fields:
        stem, value = field["stem"], None
        prefix = "" if stem == "x" else f"{stem}."
        if field["kind"] == "bytes":
            value = next((members[name] for name in bytes_names(field) if name in members), None)
        elif field["kind"] != "sparse":
            value = decode_npy(members[f"{stem}.npy"]) if f"{stem}.npy" in members else None
        else:
            value = np.zeros(manifest["parts"][-1]["genes"], field["dtype"])
            if f"{stem}/row" in members:
                columns, values = decode_row(members[f"{stem}/row"])
                value[columns] = values
            elif f"{prefix}genes.npy" in members:
                columns = decode_npy(members[f"{prefix}genes.npy"])
                value[columns] = values = decode_npy(members[f"{prefix}counts.npy"])
                assert columns.dtype == ("<u2" if part["genes"] <= 65536 else "<u4")
                assert values.dtype == part["dtypes"][field["name"]]
        sample[field["name"]] = value
    return sample, about


def read_part(folder, manifest, part, shards, first_row):
    """Its samples in stored order, each as (fields, details)."""
    files, runs = part["files"], part["runs"]
    index = read_entries(folder, files["index.bin"], "<qqI")
    splits, labels = (np.repeat(runs[key], runs["samples"]) for key in ("split", "label"))
    samples = []
    while len(samples) < part["samples"]:
        shard = next(shards)
        data, start, before = read_file(folder, shard), 0, 0
        for position in range(len(samples), len(samples) + shard["nsamples"]):
            end, row, crc = index[position]
            assert zlib.crc32(data[start:end], before) == crc
            sample, about = decode_sample(members_of(data[start:end], row), manifest, part)
            assert sample["label"] == labels[position] and shard["label"] in (None, sample["label"])
            assert shard["split"] == SPLITS[splits[position]]
            samples.append((sample | {"index": row}, {"json": about, "split": shard["split"]}))
            start, before = end, crc
        assert data[start:] == bytes(1024)

    order = [position for (position,) in read_entries(folder, files["order.bin"], "<q")]
    by_row, by_split = order[: len(index)], order[len(index) :]
    assert [index[p][1] for p in by_row] == list(range(first_row, first_row + len(index)))
    assert by_split == sorted(by_row, key=lambda position: splits[position])
    if "totals.bin" in files:
        totals = read_entries(folder, files["totals.bin"], "<d")
        bits = np.frombuffer(read_file(folder, files["panels.bin"]), np.uint8)
        panels = np.unpackbits(bits.reshape(-1, -(-part["genes"] // 8)), axis=1)
        sources = [source for source in part["sources"] for _ in range(source["samples"])]
        for (sample, details), (total,) in zip(samples, totals, strict=True):
            panel = panels[sources[sample["index"] - first_row]["panel"]]
            details.update(total=total, measured=np.flatnonzero(panel).tolist())
    return samples


def read_set(folder):
    """The manifest, and each row's (fields, details)."""
    manifest, samples = read_manifest(folder), []
    shards = iter(manifest["shardlist"])
    for part in manifest["parts"]:
        samples += read_part(folder, manifest, part, shards, len(samples))
    return manifest, sorted(samples, key=lambda sample: sample[0]["index"])
