"""Launches what encoders after BERT add to a layer, on zeros: for test_compile.py and every_kernel.py."""

import numpy as np

from rawkernels._dtypes import as_dtype
from rawkernels._records import FEATURES, Attention, Dropout, Extent, HeadNorm, Norm, Rotary


class NewerLayers:
    def __init__(self, backend, dtype, lengths, heads, head=64):
        self.backend, self.dtype, self.lengths = backend, dtype, lengths
        self.heads, self.head, self.tokens, self.hidden = heads, head, sum(lengths), heads * head
        sizes = self.tokens, len(lengths), max(lengths), self.hidden, heads, 3 * self.hidden
        self.extent = Extent(*sizes, as_dtype(dtype), head, FEATURES)
        self.rotary = Rotary(self.zeros(self.tokens, dtype="int32"), self.zeros(head // 2, dtype="float32"))
        self.dropout = Dropout(0.1, self.zeros(2, dtype="uint32"), 0)

    def zeros(self, *shape, dtype=None):
        return self.backend.zeros(shape, dtype or self.dtype)

    def operations(self):
        return self.backend.operations(self.backend.empty(self.backend.scratch_size(self.extent), np.uint8))

    def spec(self, **options):
        offsets = self.backend.asarray(np.cumsum([0, *self.lengths], dtype=np.int32))
        return Attention(offsets, max(self.lengths), self.heads, **options)

    def qkv(self, spec):
        return self.zeros(self.tokens, (spec.heads + 2 * spec.kv_heads) * self.head)

    def gated(self, activation, dropout=None):
        inner = 3 * self.hidden // 2
        x, out = self.zeros(self.tokens, self.hidden), self.zeros(self.tokens, inner)
        pre, dpre = self.zeros(self.tokens, 2 * inner), self.zeros(self.tokens, 2 * inner)
        up, down = self.zeros(2 * inner, self.hidden), self.zeros(self.hidden, inner)
        with self.operations() as ops:
            ops.linear_gated(x, up, None, activation, dropout, pre, out)
            ops.linear_grad_gated(x, down, pre, activation, dropout, dpre, None, False, out)

    def rms_norm(self):
        x, out, dx = (self.zeros(self.tokens, self.hidden) for _ in range(3))
        norm = Norm(self.zeros(self.hidden), None, 1e-5, centred=False)
        stats, dgain = self.zeros(self.tokens, 2, dtype="float32"), self.zeros(self.hidden, dtype="float32")
        with self.operations() as ops:
            ops.add_norm(x, norm=norm, out=out, stats=stats)
            ops.add_norm_backward(out, norm=norm, total=x, stats=stats, dtotal=dx, dgain=dgain)

    def turned_product(self, normed, group=1):
        spec = self.spec(rotary=self.rotary, group=group)
        x, qkv = self.zeros(self.tokens, self.hidden), self.qkv(spec)
        norm = HeadNorm(self.zeros(self.head), self.zeros(self.head), 1e-5) if normed else None
        unnormed = self.zeros(self.tokens, (spec.heads + spec.kv_heads) * self.head) if normed else None
        weight, dgains = self.zeros(qkv.shape[1], self.hidden), self.zeros(2, self.head, dtype="float32")
        with self.operations() as ops:
            ops.linear_rotary(x, weight, None, spec, qkv, norm, unnormed)
            if normed:
                ops.head_norm_backward(qkv, unnormed, spec, norm, dgains[0], dgains[1], False)

    def attention(self, d_distance=None, **options):
        spec = self.spec(**options)
        qkv, dqkv, out = self.qkv(spec), self.qkv(spec), self.zeros(self.tokens, self.hidden)
        lse = self.zeros(self.heads, self.tokens, dtype="float32")
        bits = self.backend.empty(self.backend.attention_bits_size(self.extent), np.uint8)
        dbias = None if spec.rotary else self.zeros(qkv.shape[1], dtype="float32")
        with self.operations() as ops:
            ops.attention(qkv, spec, out, lse, bits)
            ops.attention_backward(out, qkv, out, lse, bits, spec, dqkv, dbias, False, d_distance)

    def distance_bias(self):
        shape = 2 * max(self.lengths), self.heads
        self.attention(
            self.zeros(*shape, dtype="float32"), distance_bias=self.zeros(*shape), dropout=self.dropout
        )

    def distance_qk(self):
        shape = 2 * max(self.lengths), 2 * self.hidden
        self.attention(self.zeros(*shape), distance_qk=self.zeros(*shape), dropout=self.dropout)
