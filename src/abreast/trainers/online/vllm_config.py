"""The settings for generating on a vLLM server."""

import math
from dataclasses import dataclass, fields
from urllib.parse import urlsplit

from abreast.configs import options
from abreast.configs.options import Use, option
from abreast.errors import InputError
from abreast.objectives.mismatch import MODES, Correction
from abreast.trainers.anchored import AnchoredConfig

_OWN_FLAGS = "no vLLM engine runs inside the trainer, and a server is started with flags of its own"
_BOUNDS = tuple(f"vllm_importance_sampling_{name}" for name in ("mode", "clip_max", "clip_min", "cap"))


@dataclass(repr=False)
class VllmConfig(AnchoredConfig):
    use_vllm: bool = option(False, "With vllm_mode='server', generate on a vLLM server.")
    vllm_mode: str = option("colocate", "'server', or 'colocate', which the built-in sampler serves.")
    vllm_server_base_url: str | None = option(None, "The server's address, in place of host and port.", Use.FREE)
    vllm_server_host: str = option("0.0.0.0", "The server's host.", Use.FREE)
    vllm_server_port: int = option(8000, "The server's port.", Use.FREE)
    vllm_server_timeout: float = option(240.0, "Seconds that the server may take to start, or be silent.", Use.FREE)
    vllm_group_port: int = option(51216, "The trainer's port for sending weights over NCCL.", Use.FREE)
    vllm_weights_dir: str | None = option(
        None, "Send weights through this folder, which the server sees. Without NCCL, by default output_dir.", Use.FREE
    )
    vllm_structured_outputs_regex: str | None = option(None, "A pattern that the server's completions must match.")

    vllm_importance_sampling_correction: bool = option(True, "Weigh the loss by policy over server probability.")
    vllm_importance_sampling_mode: str = option("sequence_mask", f"One of {', '.join(MODES)}.")
    vllm_importance_sampling_clip_max: float | None = option(3.0, "Greater weights are truncated or masked.")
    vllm_importance_sampling_clip_min: float | None = option(None, "Smaller weights are truncated or masked.")
    vllm_importance_sampling_cap: float | None = option(None, "An older name for vllm_importance_sampling_clip_max.")

    vllm_model_impl: str = option("vllm", _OWN_FLAGS, Use.UNNEEDED)
    vllm_enable_sleep_mode: bool = option(False, _OWN_FLAGS, Use.UNNEEDED)
    vllm_gpu_memory_utilization: float = option(0.3, _OWN_FLAGS, Use.UNNEEDED)
    vllm_max_model_length: int | None = option(None, _OWN_FLAGS, Use.UNNEEDED)
    vllm_tensor_parallel_size: int = option(1, _OWN_FLAGS, Use.UNNEEDED)

    @property
    def on_server(self) -> bool:
        return self.use_vllm and self.vllm_mode == "server"

    def validate(self) -> None:
        super().validate()
        options.one_of(self, "vllm_mode", "server", "colocate")
        options.one_of(self, "vllm_importance_sampling_mode", *MODES)
        options.within(self, "vllm_server_timeout", 0.001, 1e6)
        for name in ("vllm_server_port", "vllm_group_port"):
            options.within(self, name, 1, 65535, whole=True)
        for name in _BOUNDS[1:]:
            options.within(self, name, 0, optional=True)
        if (correction := self.correction()) and correction.least >= correction.most:
            raise InputError("vllm_importance_sampling_clip_min is refused: it must be below the clip_max.")
        if self.vllm_structured_outputs_regex and not self.on_server:
            raise InputError(
                "vllm_structured_outputs_regex is refused: the built-in sampler follows no grammar. "
                "Set use_vllm=True and vllm_mode='server'."
            )
        self.server_url()

    def server_url(self) -> str:
        host = f"[{self.vllm_server_host}]" if ":" in self.vllm_server_host else self.vllm_server_host
        url = self.vllm_server_base_url or f"http://{host}:{self.vllm_server_port}"
        try:
            if (parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname and parts.port != 0:
                return url.rstrip("/").removesuffix("/v1")
        except ValueError:
            pass
        name = "vllm_server_base_url" if self.vllm_server_base_url else "vllm_server_host"
        raise InputError(f"{name}={getattr(self, name)!r} is refused: {url} is not of the form http://host:port.")

    def correction(self) -> Correction | None:
        if not (self.on_server and self.vllm_importance_sampling_correction):
            return None
        given = (self.vllm_importance_sampling_cap, self.vllm_importance_sampling_clip_max, math.inf)
        most = next(bound for bound in given if bound is not None)
        return Correction(self.vllm_importance_sampling_mode, self.vllm_importance_sampling_clip_min or 0.0, most)

    def idle_vllm_fields(self) -> dict[str, str]:
        """The fields that were set but have no effect with these settings, and the reason for each."""
        if not self.on_server:
            live = (field for field in fields(self) if options.use_of(field)[0] is not Use.UNNEEDED)
            names = self.set_among(*(field.name for field in live if field.name.startswith("vllm_")))
            return dict.fromkeys(names, "it applies only with use_vllm=True and vllm_mode='server'")
        address = self.set_among("vllm_server_host", "vllm_server_port") if self.vllm_server_base_url else []
        bounds = [] if self.vllm_importance_sampling_correction else self.set_among(*_BOUNDS)
        capped = [] if self.vllm_importance_sampling_cap is None else self.set_among(_BOUNDS[1])
        return {
            **dict.fromkeys(address, "vllm_server_base_url gives the address"),
            **dict.fromkeys(capped, "vllm_importance_sampling_cap takes its place"),
            **dict.fromkeys(bounds, "vllm_importance_sampling_correction is off"),
        }

    def set_among(self, *names: str) -> list[str]:
        """Those of the fields that differ from their defaults."""
        return [name for name in names if getattr(self, name) != self.__dataclass_fields__[name].default]
