"""The rules and the Grafana dashboard's queries, in a real Prometheus that scrapes a gateway."""

import asyncio
import json
import math
import re
from contextlib import ExitStack
from pathlib import Path

from prometheus_client import CollectorRegistry, start_http_server

from seawall.integrations import prometheus
from tests.console.servers import free_address, running
from tests.gateway.harness import gateway
from tests.support import models

FOLDER = Path(__file__).parents[2] / "monitoring"
BOARD = json.loads((FOLDER / "grafana-dashboard.json").read_text())
QUERIES = [target["expr"] for panel in BOARD["panels"] for target in panel.get("targets", ())]
RULES = (FOLDER / "prometheus-rules.yml").read_text()
RECORDED = re.findall(r"record: (seawall:(?:burn|objective)\S*)", RULES)


def flags_for(folder, jobs):
    """The rules are evaluated more often than they ask, so that the test need not wait."""
    (folder / "rules.yml").write_text(RULES.replace("interval: 30s", "interval: 250ms"))
    config = {
        "global": {"scrape_interval": "500ms", "scrape_timeout": "500ms"},
        "rule_files": ["rules.yml"],
        "scrape_configs": [
            {"job_name": job, "static_configs": [{"targets": [target]}]}
            for job, target in jobs.items()
        ],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    return f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"


def series(api, query, job):
    for name, value in {"$job": job, "$dependency": ".*", "$__rate_interval": "1m"}.items():
        query = query.replace(name, value)
    answer = api.get("/api/v1/query", params={"query": query}).json()
    assert answer["status"] == "success", (query, answer)
    return [one for one in answer["data"]["result"] if not math.isnan(float(one["value"][1]))]


async def slowly(turn):
    await asyncio.sleep(0.03)
    await models.answer(turn)


async def test_every_panel_has_data_and_every_rule_evaluates(tmp_path):
    async with models.provider() as good, models.provider() as bad, models.provider() as spent:
        good.play, bad.play = slowly, models.status(500)
        spent.play = models.status(400, ratelimit="limit=100, remaining=0, reset=1")
        common = {"protocol": "openai", "peers": good.url, "slots": 1}
        routes = {
            "queued": common | {"rate": "1000/s"},
            "limited": common | {"rate": "1/h", "timeout": 1},
            "paced": common | {"peers": spent.url},
            "watched": common | {"mode": "observe", "queue": 0},
            "down": common | {"peers": [bad.url, f"{good.url}/other"], "retry": False},
        }
        root = {"store": f"sqlite:///{tmp_path}/seawall.db"}
        async with gateway(routes, root, admin="127.0.0.1:0") as gw, asyncio.timeout(90):
            prometheus.register(gw.wall, registry := CollectorRegistry(), workers=True)
            exporter, _ = start_http_server(0, "127.0.0.1", registry)
            jobs = {"gateway": gw.admin_url[7:], "workers": f"127.0.0.1:{exporter.server_port}"}
            with ExitStack() as stack:
                stack.callback(exporter.server_close)
                stack.callback(exporter.shutdown)
                server = running("prometheus", free_address(), *flags_for(tmp_path, jobs))
                api = await asyncio.to_thread(stack.enter_context, server)
                rules = [f'{name}{{dependency="down",job="$job"}}' for name in RECORDED]
                empty = [(query, job) for query in (*QUERIES, *rules) for job in jobs]
                while empty:
                    body = {"model": "m", "messages": []}
                    urls = [f"/llm/{name}/v1/chat/completions" for name in routes] * 2
                    await asyncio.gather(*(gw.http.post(url, json=body) for url in urls))
                    await asyncio.sleep(0.5)
                    empty = await asyncio.to_thread(still_empty, api, empty)
                (group,) = api.get("/api/v1/rules").json()["data"]["groups"]
                assert {rule["health"] for rule in group["rules"]} == {"ok"}
                for name in RECORDED:
                    assert len(series(api, f'{name}{{dependency="down"}}', "")) == len(jobs)


def still_empty(api, pairs):
    found = {pair: series(api, *pair) for pair in pairs}
    assert not any("worker" in one["metric"] for rows in found.values() for one in rows)
    print("without data:", empty := [pair for pair, rows in found.items() if not rows])
    return empty
