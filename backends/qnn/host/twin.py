"""Compares the phone's `.pte` with its twin, which the emulator ran. This module runs inside a `QnnProcess`.

The emulator cannot load contexts whose methods share weights, so the phone's file is opened instead of run.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option

from backends.qnn.host.system import open_context
from backends.qnn.host.weights import BLOCK, blocks, count_missing, hashes, weight_hashes
from runtime.engines.pte.contents import Contents, read_contents
from runtime.records.verification import Twin
from runtime.system.errors import CheckFailed


def compare(
    phone_file: Path,
    twin_file: Path,
    soc: str,
    digests: Collection[str] | None,
    identical: bool,
    further: Collection[str] = (),
    renamed: Mapping[str, str] = MappingProxyType({}),
) -> Twin:
    """Raises `CheckFailed` at the first difference. `digests` are those of the contexts that the compiler returned.

    The `further` methods have twins of their own, which `compare_further` has seen. `renamed` has the names that
    the phone's file gives to the twins' methods, where those differ.
    """
    phone, twin = by_twins_names(phone_file, renamed), read_contents(twin_file)
    if not phone.is_whole():
        raise CheckFailed("It is cut short, or has stray bytes outside its contexts.")
    stock = [plan for plan in phone.program.execution_plan if plan.name not in further]
    phone = replace(phone, program=replace(phone.program, execution_plan=stock))
    compare_methods(phone, twin)

    callers = defaultdict(list)  # for each context of the phone's file, the methods that call it and the twin's context
    for plan, twin_plan in zip(phone.program.execution_plan, twin.program.execution_plan, strict=True):
        for delegate, twin_delegate in zip(plan.delegates, twin_plan.delegates, strict=True):
            compare_settings(delegate, twin_delegate, soc)
            callers[delegate.processed.index].append((plan.name, twin_delegate.processed.index))

    (spec,) = phone.program.execution_plan[0].delegates[0].compile_specs
    weight_bytes, buffer = [], flatbuffer_to_option(spec.value).backend_options.htp_options.max_sf_buf_size
    for number, (segment, methods) in enumerate(callers.items(), 1):
        context, name = phone.segment(segment), f"Context {number} of {len(callers)}"
        info = open_context(context)
        if info.soc != QcomChipset[soc]:
            raise CheckFailed(f"{name} was compiled for a SoC other than {soc}.")
        if 0 < buffer < info.spill_fill:
            raise CheckFailed(f"{name} spills more than the buffer that the contexts share.")
        if not identical:
            held, packings = np.sort(hashes(blocks(context))), []
            for method, twin_segment in methods:
                twin_context = twin.segment(twin_segment)
                twin_info = open_context(twin_context)
                graph = info.graphs.get(renamed.get(method, method))
                if info.compiler != twin_info.compiler or graph != twin_info.graphs[method]:
                    raise CheckFailed(f"{name} does not have the graph, ports and encodings of {method}.")
                weights = weight_hashes(twin_context)
                packings.append((count_missing(weights, held), len(weights), method))
            # Each method has all the weights. By itself, one may pack a small matrix in a way that sharing rules out.
            missing, count, method = min(packings)
            if missing:
                raise CheckFailed(f"{name} lacks {missing * BLOCK:,} bytes of the weights of {method}.")
            weight_bytes.append(count * BLOCK)
        if digests is not None and hashlib.sha256(context).hexdigest() not in digests:
            raise CheckFailed(f"{name} is not as the compiler returned it.")
    return Twin(identical, len(callers), sum(weight_bytes) if all(weight_bytes) else 0, digests is not None)


def by_twins_names(phone_file: Path, renamed: Mapping[str, str]) -> Contents:
    phone, names = read_contents(phone_file), {given: name for name, given in renamed.items()}
    plans = [replace(plan, name=names.get(plan.name, plan.name)) for plan in phone.program.execution_plan]
    return replace(phone, program=replace(phone.program, execution_plan=plans))


def compare_further(phone_file: Path, twin_file: Path, renamed: Mapping[str, str]) -> None:
    """For a twin of one method. The phone's must call the same contexts as its first, whose weights `compare` finds."""
    phone, twin = by_twins_names(phone_file, renamed), read_contents(twin_file)
    (twin_plan,), first = twin.program.execution_plan, phone.program.execution_plan[0]
    plan = next((plan for plan in phone.program.execution_plan if plan.name == twin_plan.name), None)
    if plan is None or outline(plan) != outline(twin_plan) or plan.delegates != first.delegates:
        raise CheckFailed(f"The method {twin_plan.name} of {phone_file.name} differs from its twin.")
    for delegate, twin_delegate in zip(plan.delegates, twin_plan.delegates, strict=True):
        graph = open_context(phone.segment(delegate.processed.index)).graphs.get(renamed.get(plan.name, plan.name))
        if graph != open_context(twin.segment(twin_delegate.processed.index)).graphs[plan.name]:
            raise CheckFailed(f"{phone_file.name} does not have the graph, ports and encodings of {plan.name}.")


def outline(plan: Any) -> Any:
    """A method, but for its contexts."""
    return replace(plan, delegates=[(delegate.id, delegate.processed.location) for delegate in plan.delegates])


def compare_methods(phone: Contents, twin: Contents) -> None:
    """Everything around the contexts: each method's tensors, memory and calls, and the constants that it returns."""

    def rest(program: Any) -> Any:
        return replace(program, execution_plan=[plan.name for plan in program.execution_plan], segments=[])

    if rest(phone.program) != rest(twin.program):
        raise CheckFailed("It has other methods.")
    constants = phone.program.constant_segment.segment_index
    if phone.segment(constants) != twin.segment(constants):
        raise CheckFailed("It has other constant tensors.")
    for plan, twin_plan in zip(phone.program.execution_plan, twin.program.execution_plan, strict=True):
        if outline(plan) != outline(twin_plan):
            raise CheckFailed(f"Its method {plan.name} differs.")


def compare_settings(delegate: Any, twin_delegate: Any, soc: str) -> None:
    """The compile spec, which the phone's runtime reads. Only the sharing of weights and of memory may differ."""

    def settings(specs: list[Any]) -> dict[str, Any]:
        found = {spec.key: flatbuffer_to_option(spec.value) for spec in specs}
        for options in found.values():
            htp = options.backend_options.htp_options
            htp.use_weight_sharing, htp.use_multi_contexts, htp.max_sf_buf_size = False, False, 0
        return found

    found = settings(delegate.compile_specs)
    if found != settings(twin_delegate.compile_specs):
        raise CheckFailed("Its compile spec differs.")
    if any(options.soc_info.soc_model != QcomChipset[soc] for options in found.values()):
        raise CheckFailed(f"Its compile spec names a SoC other than {soc}.")
