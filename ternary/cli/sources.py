"""Which model a command means: `-m`, or llama.cpp's `-hf`."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from ternary.cli.command import Decorator, retyped, together
from ternary.errors import TernaryError
lazy from ternary.system.hub import resolve_model

_DEMO = "models/tiny-b158-i2_s.gguf"
_PUBLISHED = "microsoft/bitnet-b1.58-2B-4T-gguf"
_ADDRESS = re.compile(
    r"(?:https?://)?(?:huggingface|hf)\.co/([^/?]+/[^/?]+)(?:/(?:blob|resolve|tree)/([^/?]+))?([^?]*).*"
)
_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.gguf)([@:][^/]+)?(/.+\.gguf)?", re.ASCII | re.IGNORECASE)


def model_options(several: bool = False) -> Decorator:
    """Gives the command `model`, or with `several` the list `models`."""

    def naming(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def named(model: Any, hf_repo: Any, hf_file: Any, **values: Any) -> Any:
            given = (each if several else [] if each is None else [each] for each in (model, hf_repo, hf_file))
            models = _models(*given)
            if several:
                return command(models=models, **values)
            if len(models) > 1:
                raise click.UsageError("give -m or -hf, not both")
            return command(model=models[0], **values)

        return named

    return together(
        click.option("-m", "--model", multiple=several, metavar="FILE", help="A GGUF file, or hf:owner/repo[/file]."),
        click.option(
            "-hf",
            "-hfr",
            "--hf-repo",
            multiple=several,
            metavar="REPO",
            help="Download owner/repo[@revision][:TYPE] from Hugging Face.",
        ),
        click.option("-hff", "--hf-file", multiple=several, hidden=True),
        click.option("-hft", "--hf-token", hidden=True, expose_value=False, callback=_exporting("HF_TOKEN")),
        click.option("--offline", is_flag=True, hidden=True, expose_value=False, callback=_exporting("HF_HUB_OFFLINE")),
        naming,
    )


def resolve(model: str) -> Path:
    check_prefix(model)
    return resolve_model(model, progress=True)


def check_prefix(model: str) -> None:
    """Only `hf:` causes a download, so what looks like a repository without it gets the command that has it."""
    if not model:
        raise click.UsageError("the model's name is empty")
    if address := _ADDRESS.fullmatch(model):
        repository, revision, inside = address.groups()
        meant = f"hf:{repository}{'' if revision in (None, 'main') else '@' + revision}{inside}"
    elif _REPOSITORY.fullmatch(model) and not os.path.lexists(model.partition("/")[0]):
        meant = f"hf:{model}"
    else:
        return
    command = retyped(replacing={model: meant})
    raise TernaryError(f"there is no file {model}; to download it from Hugging Face, run: {command}")


def _models(paths: Sequence[str], repositories: Sequence[str], files: Sequence[str]) -> list[str]:
    if files and len(files) != len(repositories):
        raise click.UsageError("each -hff needs an -hf, which names the file's repository")
    names = [name if name.startswith("hf:") else f"hf:{name}" for name in repositories]
    if files:
        names = [f"{name}/{file}" for name, file in zip(names, files, strict=True)]
    if not paths and not names:
        example = ("-m", _DEMO) if os.path.isfile(_DEMO) else ("-hf", _PUBLISHED)
        raise click.UsageError(f"name a model with -m FILE or -hf OWNER/REPO, for example: {retyped(*example)}")
    return [*paths, *names]


def _exporting(variable: str) -> Callable[[click.Context, click.Parameter, Any], None]:
    """huggingface_hub reads its settings from the environment, and has not been imported yet."""

    def export(_context: click.Context, _option: click.Parameter, value: str | bool | None) -> None:
        if value:
            os.environ[variable] = "1" if value is True else value

    return export
