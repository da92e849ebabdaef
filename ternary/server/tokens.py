"""/tokenize and /detokenize, in llama-server's shapes. Each is one step, which yields the reply."""

from collections.abc import Callable, Iterator
from itertools import groupby

from ternary.engine.loaded import LoadedModel
from ternary.server.fields import Fields, read_fields, refuse_the_rest, take
from ternary.tokenizer import Tokenizer

FindModel = Callable[[str | None], LoadedModel]  # from the request's `model`


def tokenize(body: bytes, find_model: FindModel) -> Iterator[Fields]:
    fields = read_fields(body)
    tokenizer, text = find_model(take(fields, "model", str, None)).tokenizer, take(fields, "content", str)
    add_special, special = take(fields, "add_special", bool, False), take(fields, "parse_special", bool, True)
    with_pieces = take(fields, "with_pieces", bool, False)
    refuse_the_rest(fields)
    ids = tokenizer.encode(text, add_bos=add_special, add_eos=add_special, special=special)
    yield {"tokens": ({"id": token, "piece": _piece(tokenizer, token)} for token in ids) if with_pieces else ids}


def detokenize(body: bytes, find_model: FindModel) -> Iterator[Fields]:
    """Control tokens are spelled out, as `tokenize` reads them."""
    fields = read_fields(body)
    model, given = find_model(take(fields, "model", str, None)), take(fields, "tokens", list)
    refuse_the_rest(fields)
    tokenizer, parts, has_text = model.tokenizer, [], False
    for is_control, run in groupby(model.ids(given), tokenizer.control_ids.__contains__):
        if is_control or (has_text and not tokenizer.normalizer.prefixes_every_part):
            parts.append(b"".join(map(tokenizer.spelling, run)).decode(errors="replace"))
        else:
            parts.append(tokenizer.decode(run))  # which takes SentencePiece's dummy space off
            has_text = True
    yield {"content": "".join(parts)}


def _piece(tokenizer: Tokenizer, token: int) -> str | list[int]:
    spelling = tokenizer.spelling(token)
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)
