"""The flags of llama.cpp that cannot change a result here. Every command accepts them, unless it has its own."""

import re
from typing import NamedTuple

import click


class Harmless(NamedTuple):
    names: str
    value: str | None = None  # a pattern for the values that are harmless; None if the flag takes none
    optional: bool = False  # whether the value may be left out


_ANY = "(?s:.*)"
_SWITCH = "(on|off|auto|true|false|enabled|disabled|-1|0|1)"
_ZERO, _ONE = r"0(\.0*)?", r"1(\.0*)?"

_TABLE = (
    # Devices
    Harmless("-ngl --gpu-layers --n-gpu-layers", r"(-?\d+|auto|all)([-+*,]\d+)*"),
    Harmless("-dev --device -sm --split-mode -ts --tensor-split -mg --main-gpu -ot --override-tensor -rpc --rpc", _ANY),
    Harmless("-ncmoe --n-cpu-moe -ncffn --n-cpu-ffn -fitt --fit-target -fitc --fit-ctx", _ANY),
    Harmless("-cmoe --cpu-moe -kvo --kv-offload --op-offload"),
    Harmless("-nkvo --no-kv-offload -nopo --no-op-offload --no-host -fit --fit", f"{_SWITCH}(,{_SWITCH})*", True),
    # Threads and batches
    Harmless("-b --batch-size -ub --ubatch-size -t --threads -tb --threads-batch -np --parallel", r"-?\d+([-+*,]\d+)*"),
    Harmless("-C --cpu-mask -Cr --cpu-range -Cb --cpu-mask-batch -Crb --cpu-range-batch --numa", _ANY),
    Harmless("--cpu-strict --cpu-strict-batch --prio --prio-batch --poll --poll-batch", _ANY),
    Harmless("-cb --cont-batching -nocb --no-cont-batching -bs --backend-sampling --warmup --no-warmup"),
    Harmless("-fa --flash-attn", f"{_SWITCH}(,{_SWITCH})*", True),
    # Memory and caches
    Harmless("--mlock --no-mmap -nr --no-repack --check-tensors --swa-full --no-context-shift"),
    Harmless("-mmp --mmap -dio --direct-io --repack", f"{_SWITCH}(,{_SWITCH})*", True),
    Harmless("-lm --load-mode -lzm --lazy-mode -dt --defrag-thold --keep", _ANY),
    Harmless("-cram --cache-ram -ctxcp --ctx-checkpoints --swa-checkpoints -cms --checkpoint-min-step", _ANY),
    Harmless("--cache-reuse -sps --slot-prompt-similarity", _ANY),
    Harmless("-kvu --kv-unified -no-kvu --no-kv-unified --cache-prompt --cache-idle-slots --no-cache-idle-slots"),
    # Speculative decoding, which changes only speed, and vision files, which text does not need
    Harmless("-md --model-draft --spec-draft-model --spec-type -ngld --gpu-layers-draft --n-gpu-layers-draft", _ANY),
    Harmless("--spec-draft-ngl --spec-draft-n-max --spec-draft-n-min --spec-draft-p-min", _ANY),
    Harmless("--draft-max --draft-min --draft-p-min -mm --mmproj", _ANY),
    Harmless("--spec-default --no-mmproj --no-mmproj-auto --no-mmproj-offload"),
    # Logs and the display
    Harmless("-v --verbose --log-verbose --verbose-prompt --log-disable --progress --simple-io --no-display-prompt"),
    Harmless("--log-prefix --no-log-prefix --log-timestamps --no-log-timestamps"),
    Harmless("--perf --no-perf --show-timings --no-show-timings --metrics --no-slots"),
    Harmless("-lv --verbosity --log-verbosity --threads-http -to --timeout", r"-?\d+"),
    Harmless("-co --color --log-colors", _SWITCH, True),
    # What is always so here; a command that samples has a seed of its own
    Harmless("--jinja --no-escape --embedding --embeddings --prefill-assistant"),
    Harmless("-s --seed", r"-?\d+"),
    # Features that this engine lacks, when they are turned off
    Harmless("-ctk --cache-type-k -ctv --cache-type-v", "f16"),
    Harmless("--reasoning-format", "auto|deepseek"),
    Harmless("--mirostat --xtc-probability --dynatemp-range --rope-freq-base --delay", _ZERO),
    Harmless("--top-nsigma --top-n-sigma --adaptive-target", f"-{_ONE}"),
    Harmless("--tfs -gan --grp-attn-n", _ONE),
    Harmless("--mirostat-lr --mirostat-ent --xtc-threshold --dynatemp-exp --adaptive-decay", _ANY),
)
HARMLESS = {name: row for row in _TABLE for name in row.names.split()}


def values_taken(name: str, value: str | None, attached: bool) -> int:
    """How many arguments after a harmless flag belong to it. `value` is the next one, or what follows its `=`."""
    row = HARMLESS[name]
    if row.value is not None and value is not None and re.fullmatch(row.value, value):
        return 0 if attached else 1
    if not attached and (row.value is None or row.optional):
        return 0
    if value is None:
        raise click.UsageError(f"{name} needs a value")
    raise click.UsageError(f"{name} {value} is not supported")
