"""Importance matrices of random values."""

import gguf
import numpy as np


def write_imatrix(work, without=(), stretched=()):
    path, random = work / "an {imatrix}.gguf", np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["corpus.txt"])
    writer.add_uint32("imatrix.chunk_count", 3)
    writer.add_uint32("imatrix.chunk_size", 512)
    for tensor in gguf.GGUFReader(work / "models/gguf/tiny.gguf").tensors:
        if len(tensor.shape) > 1 and tensor.name.startswith("blk") and tensor.name not in without:
            width = int(tensor.shape[0]) * (2 if tensor.name in stretched else 1)
            experts = int(tensor.shape[2:].prod())
            sums = random.lognormal(size=(experts, width)) * (random.random(width) > 0.05)
            writer.add_tensor(f"{tensor.name}.in_sum2", sums.astype(np.float32))
            writer.add_tensor(f"{tensor.name}.counts", np.full((experts, 1), 1536, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
