"""Writes a Llama model that has random attention weights and zeros for its bulk: make_gguf.py PATH."""

import sys

import gguf
import numpy

LAYERS, WIDTH, HIDDEN, HEADS = 8, 256, 16384, 4  # 3 x 8 MiB of bulk in a layer
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
KINDS = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]

writer = gguf.GGUFWriter(sys.argv[1], "llama")
writer.add_block_count(LAYERS)
writer.add_context_length(256)
writer.add_embedding_length(WIDTH)
writer.add_feed_forward_length(HIDDEN)
writer.add_head_count(HEADS)
writer.add_layer_norm_rms_eps(1e-5)
writer.add_tokenizer_model("llama")
writer.add_token_list(TOKENS)
writer.add_token_scores([0.0] * len(TOKENS))
writer.add_token_types(KINDS)

generator = numpy.random.default_rng(0)
ones = numpy.ones(WIDTH, numpy.float32)


def random(*shape):
    return generator.normal(0, 0.05, shape).astype(numpy.float16)


writer.add_tensor("token_embd.weight", random(len(TOKENS), WIDTH))
writer.add_tensor("output_norm.weight", ones)
writer.add_tensor("output.weight", random(len(TOKENS), WIDTH))
for layer in range(LAYERS):
    weights = {name: random(WIDTH, WIDTH) for name in ("attn_q", "attn_k", "attn_v", "attn_output")}
    weights |= {"attn_norm": ones, "ffn_norm": ones, "ffn_down": numpy.zeros((WIDTH, HIDDEN), numpy.float16)}
    weights |= {name: numpy.zeros((HIDDEN, WIDTH), numpy.float16) for name in ("ffn_gate", "ffn_up")}
    for name, weight in weights.items():
        writer.add_tensor(f"blk.{layer}.{name}.weight", weight)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
