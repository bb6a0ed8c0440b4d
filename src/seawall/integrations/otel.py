"""OpenTelemetry: metrics that are read when they are collected, and a span for each call."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

from seawall._config.values import public_url
from seawall._engine.api import Attempt, Call, Plugin, Proceed, Runtime
from seawall._extras import needs_extra
from seawall._policy.faults import Failure, Fault
from seawall._policy.usage import Labels
from seawall._protocols.models.call import report_of, request_of
from seawall._protocols.models.report import Usage
from seawall._services.monitoring.calls import status_word
from seawall._services.monitoring.counts import Json
from seawall._services.monitoring.merging import merged
from seawall._services.monitoring.metrics import METRICS, Metric, cumulative, samples
from seawall._services.monitoring.wiring import monitor_of
from seawall._services.spend.wiring import on_usage
from seawall._wall import Seawall

with needs_extra("otel"):
    from opentelemetry import context, trace
    from opentelemetry import metrics as otel_metrics

__all__ = ["instrument"]

_OPERATIONS = {"generate_content": "generate_content", "other": "other"}
_SPAN: ContextVar[trace.Span] = ContextVar("seawall.span", default=trace.INVALID_SPAN)


def instrument(
    wall: Seawall,
    *,
    metrics: bool = True,
    spans: bool = True,
    meter_provider: otel_metrics.MeterProvider | None = None,
    tracer_provider: trace.TracerProvider | None = None,
) -> None:
    """Export the wall's metrics and spans, by default through the global providers.

    Metrics add nothing to a call, but for two histograms of a model's; a span costs what the
    SDK's spans cost. Neither holds a payload or an exception's text. A second call for the same
    wall changes nothing.
    """
    runtime = wall._runtime
    if metrics and "otel metrics" not in runtime.services:
        meter = otel_metrics.get_meter("seawall", meter_provider=meter_provider)
        runtime.services["otel metrics"] = _Meters(runtime, meter)
    if spans and "otel spans" not in runtime.services:
        tracer = trace.get_tracer("seawall", tracer_provider=tracer_provider)
        runtime.services["otel spans"] = tracing = _Tracing(tracer)
        runtime.watch(lambda dep: dep.plug(tracing))


class _Meters:
    """OpenTelemetry can't observe a histogram, so each is three counters, as in Prometheus."""

    def __init__(self, runtime: Runtime, meter: otel_metrics.Meter) -> None:
        self._runtime = runtime
        self._recorder = monitor_of(runtime).recorder
        self._lock = threading.Lock()
        self._latest: tuple[dict[str, Json], list[Json]] | None = None
        self._served: set[str] = set()
        on_usage(runtime, _GenAiMeters(meter).record)
        for metric in (metric for metric in METRICS if not metric.is_gen_ai):
            gauge = metric.kind == "gauge"
            create = meter.create_observable_gauge if gauge else meter.create_observable_counter
            for suffix in (".bucket", ".count", ".sum") if metric.kind == "histogram" else ("",):
                observe = partial(self._observe, metric, suffix)
                create(f"seawall.{metric.name}{suffix}", [observe], description=metric.help)

    def _read(self, instrument: str) -> tuple[dict[str, Json], list[Json]]:
        """One snapshot serves a whole collection: an instrument that asks again begins the next."""
        with self._lock:
            if self._latest is None or instrument in self._served:
                snapshot = self._recorder.take()
                self._latest, self._served = (merged([snapshot]), [snapshot["process"]]), set()
            self._served.add(instrument)
            return self._latest

    def _observe(
        self, metric: Metric, suffix: str, _: object
    ) -> Iterator[otel_metrics.Observation]:
        if self._runtime.closed:
            return
        for labels, value in samples(metric, *self._read(metric.name + suffix)):
            if "gen_ai_request_model" in labels:
                labels["gen_ai.request.model"] = labels.pop("gen_ai_request_model")
            if suffix == ".bucket":
                for bound, count in cumulative(value):
                    yield otel_metrics.Observation(count, labels | {"le": bound})
            elif suffix:
                total = sum(value["sums" if suffix == ".sum" else "counts"])
                yield otel_metrics.Observation(total, labels)
            else:
                yield otel_metrics.Observation(value, labels)


class _GenAiMeters:
    """The two histograms of OpenTelemetry's conventions for generative AI."""

    def __init__(self, meter: otel_metrics.Meter) -> None:
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            "{token}",
            explicit_bucket_boundaries_advisory=[4**power for power in range(14)],
        )
        self._first_token = meter.create_histogram(
            "gen_ai.client.operation.time_to_first_chunk",
            "s",
            explicit_bucket_boundaries_advisory=[0.01 * 2**power for power in range(14)],
        )

    def record(self, attempt: Attempt, labels: Labels, usage: Usage) -> None:
        (tenant, model), report = labels, report_of(attempt)
        own = {"dependency": attempt.call.dep.dependency, "tenant": tenant}
        attributes = _present(own) | _operation(attempt) | {"gen_ai.request.model": model}
        self._tokens.record(usage.input, attributes | {"gen_ai.token.type": "input"})
        self._tokens.record(usage.output, attributes | {"gen_ai.token.type": "output"})
        if report is not None and report.first_token is not None:
            self._first_token.record(report.first_token, attributes)


def _operation(attempt: Attempt) -> dict[str, Any]:
    if (request := request_of(attempt.call)) is None:
        return {}
    dialect = request.dialect
    name = "embeddings" if "embed" in request.route else _OPERATIONS.get(dialect.name, "chat")
    provider = "gcp.gemini" if dialect.protocol == "gemini" else dialect.protocol
    return {"gen_ai.operation.name": name, "gen_ai.provider.name": provider}


def _gen_ai(attempt: Attempt) -> dict[str, Any]:
    """What a span says of an attempt on a model. Of several attempts, the last is kept."""
    if (report := report_of(attempt)) is None:
        return {}
    named: dict[str, Any] = {
        "request.model": report.model,
        "response.model": report.answered_by,
        "response.time_to_first_chunk": report.first_token,
    }
    if (usage := report.usage) is not None:
        named |= {
            "usage.input_tokens": usage.input,
            "usage.output_tokens": usage.output,
            "usage.cache_read.input_tokens": usage.cache_read,
            "usage.cache_creation.input_tokens": usage.cache_write,
            "usage.reasoning.output_tokens": usage.reasoning,
        }
    return _operation(attempt) | _present({f"gen_ai.{key}": value for key, value in named.items()})


class _Tracing(Plugin):
    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer
        #: Streams and tasks that go on after the call has returned, until their verdict.
        self._open: dict[Attempt, tuple[trace.Span, Call]] = {}

    async def around_call(self, call: Call, proceed: Proceed) -> None:
        dependency = call.dep.dependency
        attributes = {"seawall.dependency": dependency, "seawall.skill": call.skill}
        span = self._tracer.start_span(f"seawall {dependency}", attributes=attributes)
        token, attached = _SPAN.set(span), context.attach(trace.set_span_in_context(span))
        try:
            await proceed(call)
        except BaseException as error:
            cancelled = isinstance(error, asyncio.CancelledError | GeneratorExit)
            _end(span, call, Failure(Fault.CANCELLED if cancelled else Fault.CRASHED))
            raise
        finally:
            if _SPAN.get() is span:
                _SPAN.reset(token)
                context.detach(attached)
        if (attempt := call.attempt) is None:
            _end(span, call, call.failure)
            return
        self._open[attempt] = span, call
        if attempt.finished and self._open.pop(attempt, None) is not None:
            _end(span, call, attempt.call.failure)

    def attempt_ended(self, attempt: Attempt, failure: Failure | None, value: object) -> None:
        deferred = self._open.pop(attempt, None)
        span = deferred[0] if deferred else _SPAN.get()
        if span.is_recording():
            attributes = {
                "seawall.dependency": attempt.call.dep.name,
                "seawall.attempt": attempt.number,
                "seawall.peer": public_url(attempt.peer.url),
                "seawall.seconds": attempt.call.clock() - attempt.started,
                "seawall.status": status_word(failure),
            }
            span.add_event("seawall.attempt", _present(attributes))
            if about_model := _gen_ai(attempt):
                span.set_attributes(about_model)
        if deferred:
            _end(*deferred, failure)


def _present(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if value not in (None, "")}


def _end(span: trace.Span, call: Call, failure: Failure | None) -> None:
    if span.is_recording():
        attributes = {
            "seawall.status": status_word(failure),
            "seawall.executed": "yes" if failure is None else failure.executed.value,
            "seawall.fault": failure and failure.fault.name.lower(),
            "seawall.attempts": call.attempts,
            "seawall.peer": call.peer and public_url(call.peer.url),
            "seawall.cell": call.dep.name[len(call.dep.dependency) + 1 :],
            "seawall.fallback": call.fallback and call.fallback.target,
        }
        span.set_attributes(_present(attributes))
        if failure is not None and failure.fault not in (Fault.CANCELLED, Fault.INTERRUPTED):
            span.set_status(trace.StatusCode.ERROR, failure.reason or failure.status.value)
    span.end()
