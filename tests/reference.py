"""Every graph in plain NumPy, from a file's weights, with nothing rounded. It shares no code with the engine."""

import numpy as np

from ggufio import GGUFFile

MERGED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def hadamard(x, block):
    matrix = np.ones((1, 1), x.dtype)
    while len(matrix) < block:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return (x.reshape(-1, block) @ matrix).reshape(x.shape) / block**0.5


class Reference:
    """`rounding`, if set, is applied to the input of every matrix but the head."""

    def __init__(self, path, dtype=np.float64):
        with GGUFFile(path) as file:
            self.weights = {name.removesuffix(".weight"): t.floats().astype(dtype) for name, t in file.tensors.items()}
            self.name = file.metadata["general.architecture"]
            self.keys = {key.removeprefix(self.name + "."): value for key, value in file.metadata.items()}
        self.rounding = None
        self.rotated = {
            name.removesuffix(".weight")
            for key in ("weight_names", "inverse_weight_names")
            for name in self.keys.get(f"prism.hadamard.{key}", [])
        }

    def hidden(self, ids):
        x = self.weights["token_embd"][ids]
        x = x * (x.shape[1] ** 0.5 if self.name == "gemma3" else self.keys.get("embedding_scale", 1))
        if "token_embd" in self.rotated:
            x = hadamard(x, self.keys["prism.hadamard.block_size"]) * self.signs(x.shape[1])
        scale = self.keys.get("residual_scale", 1)
        for number in range(self.keys["block_count"] - self.keys.get("nextn_predict_layers", 0)):
            block = f"blk.{number}."
            mixer = self.delta if block + "ssm_a" in self.weights else self.attention
            mixed = mixer(self.norm(x, block + "attn_norm"), block)
            x = x + scale * (self.norm(mixed, block + "post_attention_norm") if self.name == "gemma3" else mixed)
            norm = "post_attention_norm" if self.name == "qwen35" else "ffn_norm"
            feed_forward = self.experts if self.name == "maple" else self.feed_forward
            x = x + scale * self.norm(feed_forward(self.norm(x, block + norm), block), block + "post_ffw_norm")
        return self.norm(x, "output_norm")

    def logits(self, ids):
        head = "output" if "output" in self.weights else "token_embd"
        return self.linear(self.hidden(ids), head) / self.keys.get("logit_scale", 1)

    def signs(self, width):
        if self.keys["prism.hadamard.sign_mode"] == "identity":
            return 1
        widths = self.keys["prism.hadamard.sign_widths"].tolist()
        return self.keys["prism.hadamard.sign_values"][sum(widths[: widths.index(width)]) :][:width]

    def norm(self, x, name):
        if name not in self.weights:
            return x
        epsilon = self.keys["attention.layer_norm_rms_epsilon"]
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * self.weights[name]

    def linear(self, x, name):
        x = self.norm(x, name + "_norm_in")
        if name in self.rotated:
            x = hadamard(x * self.signs(x.shape[1]), self.keys["prism.hadamard.block_size"])
        if self.rounding and name.startswith("blk."):
            x = self.rounding(x)
        return x @ self.weights[name].T * self.weights.get(name + ".scale", 1)

    def joined(self, h, block, merged, parts):
        if block + merged in self.weights:
            return self.linear(h, block + merged)
        return np.hstack([self.linear(h, block + part) for part in parts])

    def feed_forward(self, h, block):
        gate = self.linear(h, block + "ffn_gate")
        if self.name == "gemma3":
            gate = gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)))
        else:
            gate = np.maximum(gate, 0) ** 2 if self.name in ("bitnet-b1.58", "bitnet-25") else gate * sigmoid(gate)
        units = gate * self.linear(h, block + "ffn_up")
        return self.linear(self.norm(units, block + "ffn_sub_norm"), block + "ffn_down")

    def experts(self, h, block):
        scores, limit = self.linear(h, block + "ffn_gate_inp"), self.keys["swiglu_clamp_exp"][0]
        chosen = scores >= np.sort(scores)[:, [-self.keys["expert_used_count"]]]
        shares = np.exp(scores - scores.max(-1, keepdims=True)) * chosen
        gate, up = (self.linear(h, f"{block}ffn_{name}_exps").reshape(*scores.shape, -1) for name in ("gate", "up"))
        gate = np.minimum(gate, limit)
        units = gate * sigmoid(gate) * up.clip(-limit, limit) * (shares / shares.sum(-1, keepdims=True))[..., None]
        return np.einsum(
            "teu,edu->td", units, self.weights[block + "ffn_down_exps"].reshape(len(scores.T), len(h.T), -1)
        )

    def window(self, block):
        pattern, number = self.keys.get("attention.sliding_window_pattern", 6), int(block.split(".")[1])
        slides = pattern[number] if np.ndim(pattern) else (number + 1) % pattern
        return self.keys.get("attention.sliding_window", 0) if slides else 0

    def rope(self, x, block):
        if self.name == "maple" and not self.window(block):
            return x
        count = self.keys.get("rope.dimension_count", x.shape[2])
        pairs = np.arange(count // 2)
        first, second = (2 * pairs, 2 * pairs + 1) if self.name in ("llama", "minicpm") else (pairs, pairs + len(pairs))
        base = self.keys.get("rope.freq_base", 1e4)
        if self.window(block):
            base = self.keys.get("rope.freq_base_swa", 1e4 if self.name == "gemma3" else base)
        is_long = self.keys["context_length"] > self.keys.get("rope.scaling.original_context_length", np.inf)
        factors = self.weights.get("rope_factors_long" if is_long else "rope_factors_short", 1)
        angles = np.outer(range(len(x)), base ** (-2 * pairs / count) / factors)[:, None]
        turned, x = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles), x.copy()
        x[..., first], x[..., second] = turned.real, turned.imag
        return x

    def attention(self, h, block):
        heads, kv_heads = self.keys["attention.head_count"], self.keys["attention.head_count_kv"]
        size, tokens = self.keys.get("attention.key_length", h.shape[1] // heads), len(h)
        joined = self.joined(h, block, "attn_qkv", ["attn_q", "attn_k", "attn_v"])
        q, k, v = np.split(joined, [-2 * kv_heads * size, -kv_heads * size], axis=1)
        q, gate = np.split(q.reshape(tokens, heads, -1), [size], axis=2)
        k, v = (each.reshape(tokens, kv_heads, size).repeat(heads // kv_heads, 1) for each in (k, v))
        if self.name == "hunyuan-dense":
            q, k = (self.norm(self.rope(x, block), f"{block}attn_{name}_norm") for name, x in (("q", q), ("k", k)))
        else:
            q, k = (self.rope(self.norm(x, f"{block}attn_{name}_norm"), block) for name, x in (("q", q), ("k", k)))
        seen = np.tri(tokens) - np.tri(tokens, k=-(self.window(block) or tokens))
        scores = np.where(seen, q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) / size**0.5, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        out = (shares / shares.sum(-1, keepdims=True) @ v.transpose(1, 0, 2)).transpose(1, 0, 2)
        out = (out * sigmoid(gate) if gate.size else out).reshape(tokens, -1)
        return self.linear(self.norm(out, block + "attn_sub_norm"), block + "attn_output")

    def delta(self, h, block):
        groups, heads, size = (self.keys[f"ssm.{key}"] for key in ("group_count", "time_step_rank", "state_size"))
        qkv_gate, beta_alpha = (self.joined(h, block, merged, parts) for merged, parts in MERGED.items())
        (u, z), (beta, alpha) = np.split(qkv_gate, [-heads * size], axis=1), np.split(beta_alpha, 2, axis=1)
        taps, tokens = self.weights[block + "ssm_conv1d"], len(h)
        u = np.pad(u, ((taps.shape[1] - 1, 0), (0, 0)))
        c = sum(tap * u[delay : delay + tokens] for delay, tap in enumerate(taps.T))
        q, k, v = np.split((c * sigmoid(c)).reshape(tokens, -1, size), [groups, 2 * groups], axis=1)
        epsilon = self.keys["attention.layer_norm_rms_epsilon"]
        q, k = ((x / np.sqrt((x * x).sum(-1, keepdims=True) + epsilon))[:, np.arange(heads) % groups] for x in (q, k))
        decay = np.exp(self.weights[block + "ssm_a"] * np.logaddexp(0, alpha + self.weights[block + "ssm_dt.bias"]))
        state, out = np.zeros((heads, size, size)), np.empty_like(v)
        for t in range(tokens):
            state *= decay[t, :, None, None]
            change = sigmoid(beta[t, :, None]) * (v[t] - np.einsum("hvk,hk->hv", state, k[t]))
            state += change[:, :, None] * k[t, :, None]
            out[t] = np.einsum("hvk,hk->hv", state, q[t]) / size**0.5
        out = self.norm(out, block + "ssm_norm") * (z * sigmoid(z)).reshape(out.shape)
        if block + "ssm_out" in self.rotated and self.keys.get("prism.hadamard.gdn_v_grouped"):
            out = out.reshape(tokens, -1, groups, size).transpose(0, 2, 1, 3)
        return self.linear(out.reshape(tokens, -1), block + "ssm_out")
