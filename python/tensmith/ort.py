"""Puts tensmith under ONNX Runtime, and so under the libraries that are built on it.

    import tensmith.ort
    tensmith.ort.enable()

Invariant: sessions stay ONNX Runtime's own. All that changes is their list of providers.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import onnxruntime

from . import _native
from .errors import FallbackWarning, OptionsError, UnsupportedError
from .options import Options, portable

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["PROVIDER", "LeftNode", "Report", "disable", "enable", "library_path", "register", "report"]

#: The name of the execution provider.
PROVIDER = "TensmithExecutionProvider"

_CPU = "CPUExecutionProvider"
_SPINNING = "session.intra_op.allow_spinning"
# Azure's provider calls remote endpoints, and takes no other node.
_NOT_ACCELERATORS = (_CPU, "AzureExecutionProvider", PROVIDER)
# These options are about the names of a model's sizes, so the provider applies each where it fits.
_SIZES = ("dims", "max_dims", "typical_dims")

# Both the constructor and `set_providers` go through this, also in classes that were imported earlier.
_create_stock_session = onnxruntime.InferenceSession._create_inference_session
_lock = threading.Lock()


def library_path() -> str:
    """The plugin, which ONNX Runtime can load in any Python process."""
    return _native.__file__


def register() -> None:
    """Makes the provider available to the sessions that name it. `enable` does this too."""
    with _lock:
        if all(device.ep_name != PROVIDER for device in onnxruntime.get_ep_devices()):
            onnxruntime.register_execution_provider_library(PROVIDER, library_path())


def enable(**options: Unpack[Options]) -> _Restore:
    """From now on, each new session that would have run on the CPU runs on tensmith.

    It takes the options of `tensmith.compile`. `disable` undoes it, and so does the end of a `with` block.
    """
    settings = _Settings(portable(options))
    register()
    if PROVIDER not in onnxruntime.get_available_providers():
        raise UnsupportedError(
            f"ONNX Runtime {onnxruntime.__version__} does not take a plugin in a session's `providers`\n"
            "help: upgrade it, or use `register` and `SessionOptions.add_provider_for_devices`"
        )

    def create(session: Any, providers: Any, provider_options: Any, *rest: Any, **keywords: Any) -> None:
        _create_session(
            session,
            settings,
            providers,
            provider_options,
            lambda *chosen: _create_stock_session(session, *chosen, *rest, **keywords),
        )

    restore = _Restore(onnxruntime.InferenceSession._create_inference_session)
    onnxruntime.InferenceSession._create_inference_session = create
    return restore


def disable() -> None:
    """Undoes `enable` for new sessions. Those that exist go on as they are."""
    onnxruntime.InferenceSession._create_inference_session = _create_stock_session


@dataclass(frozen=True, repr=False)
class _Restore:
    create: Any

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_exception: object) -> None:
        onnxruntime.InferenceSession._create_inference_session = self.create

    def __repr__(self) -> str:
        return "<tensmith runs ONNX Runtime's new sessions>"


class LeftNode(NamedTuple):
    """A node that stays with ONNX Runtime."""

    name: str
    op: str
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    """What became of a session's nodes. It prints with one line for each op and reason."""

    _text: str = field(compare=False)
    #: How many nodes each of tensmith's partitions has.
    partitions: list[int]
    left: list[LeftNode]
    #: How often a partition has been compiled so far.
    compilations: int
    notes: list[str]

    def __repr__(self) -> str:
        return self._text


def report(session: onnxruntime.InferenceSession) -> Report:
    """What tensmith took of a session that was made under `enable`, what it left, and why."""
    link = getattr(session, "_tensmith_link", None)
    if link is None or PROVIDER not in session.get_providers():
        raise OptionsError(
            f"the session was not put on tensmith by `enable`: its providers are {session.get_providers()}\n"
            "help: call `tensmith.ort.enable()` before the session is made"
        )
    text, partitions, left, compilations, notes = link.report()
    return Report(text, partitions, [LeftNode(*node) for node in left], compilations, notes)


class _Settings:
    """The options of `enable`, in the two ways that they reach a provider."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.linked = {name: value for name, value in options.items() if name not in (*_SIZES, "threads")}
        # A mistake should show here, and not inside the library that makes the session.
        _native.Link(options)
        unsized = {name: value for name, value in options.items() if name not in _SIZES}
        _native.compile(_native.Model.parse("fn main(x: f32[1]) { return x }"), {"threads": 1} | unsized)
        self.as_text = {
            f"{kind}.{name}": size for kind in _SIZES for name, size in options.get(kind, {}).items()
        }
        if "threads" in options:
            self.as_text["threads"] = options["threads"]


def _create_session(
    session: Any, settings: _Settings, providers: Any, provider_options: Any, create: Any
) -> None:
    """`create` takes providers and their options."""
    listed = _listed(providers, provider_options)
    if listed is None or not _would_run_on_cpu(session, providers, [name for name, _ in listed]):
        create(providers, provider_options)
        return
    session._sess_options = _without_spinning(session._sess_options or onnxruntime.SessionOptions())
    link = session._tensmith_link = _native.Link(settings.linked)
    own = settings.as_text | dict(listed).get(PROVIDER, {}) | dict([link.option()])
    others = [(name, options) for name, options in listed if name != PROVIDER]
    try:
        create([(PROVIDER, own), *(others or [(_CPU, {})])], None)
    except Exception as error:
        failure = link.failure()
        if failure is None:
            raise
        if settings.linked.get("strict_device"):
            raise UnsupportedError(failure) from error
        warnings.warn(f"tensmith leaves the model to ONNX Runtime: {failure}", FallbackWarning, stacklevel=4)
        create(others, None)


def _without_spinning(options: onnxruntime.SessionOptions) -> onnxruntime.SessionOptions:
    """After a node of its own, ONNX Runtime's threads would spin on the cores that tensmith's need."""
    try:
        options.get_session_config_entry(_SPINNING)
    except RuntimeError:
        options.add_session_config_entry(_SPINNING, "0")
    return options


def _listed(providers: Any, provider_options: Any) -> list[tuple[str, dict[str, Any]]] | None:
    """Each provider with its options, or `None` if ONNX Runtime will refuse the arguments."""
    providers = [] if providers is None else providers
    if not isinstance(providers, Sequence) or isinstance(providers, str):
        return None
    if provider_options is not None and providers:
        if not isinstance(provider_options, Sequence) or len(provider_options) != len(providers):
            return None
        providers = list(zip(providers, provider_options, strict=True))
    listed: list[Any] = [(provider, {}) if isinstance(provider, str) else provider for provider in providers]
    is_valid = all(
        isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str) and isinstance(pair[1], dict)
        for pair in listed
    )
    return listed if is_valid else None


def _would_run_on_cpu(session: Any, providers: Any, names: list[str]) -> bool:
    # This is how a session tries again after a provider has failed, which may have been tensmith.
    if providers is not None and providers is getattr(session, "_fallback_providers", None):
        return False
    options = session._sess_options
    # A graph that is to be saved cannot have compiled nodes.
    if options is not None and (options.optimized_model_filepath or (options.has_providers() and not names)):
        return False
    ahead = names[: names.index(_CPU)] if _CPU in names else names
    available = onnxruntime.get_available_providers()
    return all(name in _NOT_ACCELERATORS or name not in available for name in ahead)
