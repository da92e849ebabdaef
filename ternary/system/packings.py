"""Which of a repository's GGUF files to run, judged by their names."""

import re
from collections.abc import Sequence


def _word(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z0-9])(?:{pattern})(?![a-z0-9])", re.IGNORECASE)


# Best first. Packings of ternary weights hold the same values and run equally fast, so the smaller download leads,
# unless it may have rounded the scales. Q4_K_M is llama.cpp's choice for other models.
_TERNARY = "ptq1_0 pq2_0 stq1_0 i2_s q2_0 tq1_0 tq2_0 q1_0 iq1_bn iq2_bn iq2_bn_r4 tl2 tl1"
_ORDINARY = "q4_k_m q8_0 q6_k q5_k_m q5_k_s q5_1 q5_0 q4_k_s q4_k iq4_nl q4_1 q4_0 f16 fp16 bf16 f32 fp32"
_TYPE = _word(
    r"(?:i|t|p|pt|st)?q\d(?:_(?:\d|k|s|m|l|xl|xs|xxs|nl|bn|r4|g\d+))*|i2_s|tl[12]|b?fp?(?:16|32)|mxfp4(?:_moe)?"
)
_ROUNDED = re.compile(r"q[23]_k|iq[123]_(?!bn)")  # types that only a model with ordinary weights is offered in
_NOT_A_MODEL = _word("mmproj|imatrix(?=(?:_[a-z]+)?\\.gguf)")
_DRAFTER = _word(r"dspark|dflash\d*|eagle\d*|draft(?:er)?|(?:^|(?<=/))mtp")
_MTP = _word("mtp")  # later in a name: the whole model, and a draft block that is not used
_SHARD = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)


def language_models(names: Sequence[str], type_name: str | None = None) -> list[str]:
    """Without vision and draft files, and of the given type. That may also be any other part of a name."""
    models = [name for name in names if not _NOT_A_MODEL.search(name)]
    models = [name for name in models if not _DRAFTER.search(name)] or models
    if type_name is None:
        return models
    wanted = type_name.lower()
    if exact := [name for name in models if _type(name) == wanted]:
        return exact
    if _TYPE.fullmatch(wanted):
        return [name for name in models if _type(name).startswith(wanted + "_")]
    tagged = [name for name in models if _word(re.escape(wanted)).search(name)]
    return tagged or (models if wanted == "latest" else [])


def choose(names: Sequence[str]) -> str | None:
    """The best packing, or None unless the files are all one model."""
    if len(names) == 1:
        return names[0]
    if len({_model(name) for name in names}) != 1:
        return None
    rounded = any(_ROUNDED.match(_type(name)) for name in names)  # then a ternary type would have ruined it
    order = (_ORDINARY if rounded else f"{_TERNARY} {_ORDINARY}").split()
    types = {name: re.sub(r"_g\d+$", "", _type(name)) for name in names}
    if len(set(types.values())) == 1:
        order = list(types.values())
    ranked = [
        (order.index(kind), bool(_MTP.search(name)), len(name), name) for name, kind in types.items() if kind in order
    ]
    return min(ranked)[-1] if ranked else None


def _type(name: str) -> str:
    """Of several, the layers': the others are the source's (`bf16-i2_s`) or a part's (`PQ2_0-MTP-Q8_0`)."""
    types = _TYPE.findall(name.rpartition("/")[2].lower()) or _TYPE.findall(name.lower())
    return min(types, key=lambda kind: kind.startswith(("f", "bf")), default="")


def _model(name: str) -> tuple[str, ...]:
    """What is left of the name without the packing."""
    words = re.findall(r"[^\W_]+", _TYPE.sub("", _SHARD.sub("", name)).lower())
    return tuple(word for word in words if not re.fullmatch(r"mtp|ud|g\d+", word))
