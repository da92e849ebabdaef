"""Models named `hf:owner/repo[@revision][:TYPE][/file]`, downloaded into the Hugging Face cache.

Nothing else causes a download.
"""

import contextlib
import json
import logging
import os
import posixpath
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

lazy import huggingface_hub
lazy from huggingface_hub import constants, errors, file_download
lazy from tqdm import tqdm

from ggufio import split_names
from ggufio.tile_sizes import CONFIG_NAME
from ternary.errors import TernaryError
lazy from ternary.system import packings  # its patterns would be compiled at every launch

PREFIX = "hf:"
_CHECKPOINT_FILE = re.compile(
    r"(generation_|tokenizer_)?config\.json|tokenizer\.(json|model)|added_tokens\.json|special_tokens_map\.json"
    r"|chat_template\.(jinja|json)|hadamard_packing\.json|model.*\.safetensors(\.index\.json)?"
)
_NAME = r"(?:refs/(?:pr|convert)/)?[^/@:]+"
_SOURCE = re.compile(
    r"hf:(?://)?(?P<id>[^/@:]+/[^/@:]+)"
    rf"(?:@(?P<revision>{_NAME}))?(?::(?P<type>[^/@:]+)(?(revision)|(?:@(?P<late_revision>{_NAME}))?))?"
    r"(?:/(?P<inside>.+))?"
)
_LONGEST_WAIT_SECONDS = 7 * 24 * 3600
_MOST_LISTED = 30
_log = logging.getLogger("ternary")


def resolve_model(source: str | os.PathLike[str], *, progress: bool = False) -> Path:
    """The local path of a GGUF model, downloading it first if `source` names one on the hub."""
    if not os.fspath(source).startswith(PREFIX):
        return Path(source)
    return _Repository(os.fspath(source), progress).fetch_gguf()


def resolve_checkpoint(source: str | os.PathLike[str], *, progress: bool = False) -> Path:
    """Like `resolve_model`, but a repository or folder that holds a checkpoint gives that checkpoint's folder."""
    if not os.fspath(source).startswith(PREFIX):
        return Path(source)
    repository = _Repository(os.fspath(source), progress)
    return repository.fetch_checkpoint() if repository.checkpoint_files() else repository.fetch_gguf()


class _Repository:
    def __init__(self, source: str, progress: bool) -> None:
        self._source = source.rstrip("/")
        match = _SOURCE.fullmatch(self._source)
        named = {name: text for name, text in match.groupdict().items() if text} if match else {}
        revision = named.get("revision") or named.get("late_revision")
        parts = unquote("/".join(named.values())).split("/")
        if any(part in ("", ".", "..") or not part.isprintable() for part in parts):
            raise TernaryError(f"{source!r} is not of the form hf:owner/repo[@revision][:TYPE][/file]")
        self._id, self._inside, self._type = named["id"], named.get("inside", ""), named.get("type")
        self._revision = unquote(revision or "main")
        self._name = f"{PREFIX}{self._id}@{revision}" if revision else PREFIX + self._id
        self._progress = progress
        self._cached: set[str] | None = None  # set if the hub cannot be reached
        self._knows_all_files = True
        self._files = self._list_files()

    def checkpoint_files(self) -> list[str]:
        """The files that conversion reads, or none if there is no checkpoint here."""
        here = [name for name in self._files if posixpath.dirname(name) == self._inside]
        wanted = [name for name in here if _CHECKPOINT_FILE.fullmatch(posixpath.basename(name))]
        return wanted if not self._type and any(name.endswith(".safetensors") for name in wanted) else []

    def fetch_checkpoint(self) -> Path:
        return self._download(self.checkpoint_files())[0].parent

    def fetch_gguf(self) -> Path:
        names = split_names(self._choose_gguf())
        if missing := set(names) - self._files:
            raise TernaryError(f"{self._source} is split, and its part {min(missing)} is missing{self._note}")
        tile_sizes = {posixpath.join(posixpath.dirname(names[0]), CONFIG_NAME)} & self._files
        return self._download([*names, *tile_sizes])[0]

    @property
    def _note(self) -> str:
        return " (the hub cannot be reached, so only the cache was searched)" if self._cached else ""

    def _choose_gguf(self) -> str:
        ggufs = [name for name in self._files if name.lower().endswith(".gguf")]
        if self._inside in ggufs:  # as in llama.cpp, a file's name counts for more than a type
            return self._inside
        models = sorted({split_names(name)[0] for name in ggufs})
        within = [name for name in models if not self._inside or name.startswith(self._inside + "/")]
        if within and not self._knows_all_files:
            raise TernaryError(
                f"the hub cannot be reached, so it is not known which model {self._source} means; "
                f"name one of those in the cache as {self._name}/FILE: {_listed(within)}"
            )
        candidates = packings.language_models(within, self._type)
        if chosen := packings.choose(candidates):
            if len(within) > 1:
                _log.info("using %s; %s:TYPE or %s/FILE names another", chosen, self._name, self._name)
            return chosen
        if candidates:
            raise TernaryError(
                f"{self._source} has several models; name one as {self._name}/FILE: {_listed(candidates)}"
            )
        wanted = self._inside if not within else f"of type {self._type}" if self._type else "with a language model"
        fault = f"{self._name} has no GGUF file {wanted}".rstrip() + self._note
        if models:
            raise TernaryError(f"{fault}; it has {_listed(models)}")
        if any(name.endswith(".safetensors") for name in self._files):
            command = f"ternary convert {self._name} -o model.gguf --type q8_0"
            raise TernaryError(
                f"{fault}: make one with `{command}` (or i2_s, for a BitNet model), then use -m model.gguf"
            )
        raise TernaryError(fault)

    def _list_files(self) -> set[str]:
        try:
            return set(huggingface_hub.list_repo_files(self._id, revision=self._revision))
        except Exception as error:  # the HTTP client's errors share no base class across the library's versions
            cached = self._cached_files()
            if not cached:
                raise self._explain(error) from None
        self._cached = cached
        try:
            return cached.union(json.loads(self._listing.read_bytes()))
        except OSError, ValueError:  # another program filled the cache
            self._knows_all_files = False
            return cached

    @property
    def _listing(self) -> Path:
        """All of the revision's files, to choose from when offline."""
        folder = file_download.repo_folder_name(repo_id=self._id, repo_type="model")
        revision = "" if self._revision == "main" else "@" + quote(self._revision, safe="")
        return Path(constants.HF_HUB_CACHE, folder, f"ternary-files{revision}.json")

    def _cached_files(self) -> set[str]:
        try:
            repositories = huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).repos
        except huggingface_hub.CacheNotFound, OSError, ValueError:
            return set()
        return {
            file.file_path.relative_to(revision.snapshot_path).as_posix()
            for repository in repositories
            if (repository.repo_type, repository.repo_id) == ("model", self._id)
            for revision in repository.revisions
            if self._revision in (revision.commit_hash, *(Path(ref).as_posix() for ref in revision.refs))
            for file in revision.files
        }

    def _download(self, names: list[str]) -> list[Path]:
        class NoBar(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **{**options, "disable": True})

        # Behind a slow mirror this may be set to decades, which overflows the HTTP client's wait.
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT_SECONDS)
        offline = self._cached is not None
        if self._cached and (missing := set(names) - self._cached):
            held = _listed(sorted(self._cached))
            raise TernaryError(
                f"{self._source} needs {min(missing)}, which is missing{self._note}; the cache has {held}"
            )
        options: dict[str, Any] = {"local_files_only": offline, "tqdm_class": None if self._progress else NoBar}
        try:
            paths = [
                Path(huggingface_hub.hf_hub_download(self._id, name, revision=self._revision, **options))
                for name in names
            ]
        except Exception as error:
            raise self._explain(error) from None
        if not offline:
            with contextlib.suppress(OSError):  # a cache may be read-only
                self._listing.write_text(json.dumps(sorted(self._files)))
        return paths

    def _explain(self, error: Exception) -> TernaryError:
        if isinstance(error, errors.GatedRepoError):
            cause = "the repository is gated: accept its terms on the hub, and log in with `hf auth login`"
        elif isinstance(error, errors.RevisionNotFoundError):
            cause = f"the repository has no branch, tag or commit {self._revision}"
        elif isinstance(error, errors.RepositoryNotFoundError):
            cause = "there is no such repository (for a private one, log in with `hf auth login`)"
        else:
            cause = " ".join(str(error).split())[:300] or type(error).__name__
        return TernaryError(f"cannot download {self._source}: {cause}")


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_LISTED]) + (", ..." if len(names) > _MOST_LISTED else "")
