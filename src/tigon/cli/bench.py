"""`tigon bench`: each op and a whole training step, beside the floor and the implementations."""

import contextlib
import importlib.util
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from tigon.bench import longest
from tigon.bench.comparison import Comparison, DeviceLost
from tigon.bench.jobs import STEP, Job, choose_jobs, known_names, known_peers
from tigon.bench.kernels import Kernels, kernels_of
from tigon.bench.meter import Meter
from tigon.bench.recording import Record
from tigon.bench.results import FOLDER, TIGON, ResultsError, Row, Status
from tigon.bench.revisions import GitError, Revision, resolve, running_revision
from tigon.bench.running import Runner
from tigon.bench.scenarios import SCENARIOS
from tigon.bench.unsloth_peer import unsloth_peer
from tigon.cli.bench_longest import Confirmation, print_longest
from tigon.cli.bench_tables import heading, speed_summaries, workload_table
from tigon.cli.terminal import fail, plain_console, require_known
from tigon.runtime import dispatch
from tigon.runtime.device import default_device, limits
from tigon.runtime.environment import describe_environment

LONGEST = " or ".join(map(repr, longest.SEARCHES))

_HELP = {
    "names": f"Only these: ops; {', '.join(SCENARIOS)}, or '{STEP}' for all of those; {LONGEST} runs only if named.",
    "shape": "Only workloads whose names hold this text.",
    "size": "Run each workload at this size in place of its own. Mostly that is tokens.",
    "series": "Also run each op's first workload at a quarter and a sixteenth of its size.",
    "peer": "Only this implementation beside Tigon.",
    "without": "Leave this implementation out. With --warm-up, that may be Tigon.",
    "rounds": "Turns for each implementation. Slow ones get fewer.",
    "list": "Print the chosen workloads, and run nothing.",
    "warm_up": "Only run each implementation once, to fill the compilers' caches. Several such runs can share a GPU.",
    "cold_start": "Also time each step's first run, in a new process with empty compiler caches.",
    "output": "The folder of results.",
    "save": "Store the results.",
    "resume": "Pass over the workloads that have results.",
    "overwrite": "Replace the results of the chosen workloads.",
    "commit": "Measure this commit's kernels, from the repository that you are in.",
    "stated_commit": "For a tree with no .git: the whole hash that it came from, with '+dirty' if it has changed.",
    "stated_date": "That commit's date, as `git log -1 --format=%cI` gives it.",
    "confirm": "Run each longest sequence: folded into rows, or also the longest of all in one piece (minutes).",
    "memory": "Find the longest sequence within so many GB, as on a smaller card.",
}


def bench(
    names: Annotated[list[str] | None, typer.Argument(metavar="NAME", help=_HELP["names"])] = None,
    shape: Annotated[list[str] | None, typer.Option(metavar="TEXT", help=_HELP["shape"])] = None,
    size: Annotated[list[int] | None, typer.Option(min=1, max=2**31, metavar="N", help=_HELP["size"])] = None,
    series: Annotated[bool, typer.Option(help=_HELP["series"])] = True,
    peer: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_HELP["peer"])] = None,
    without: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_HELP["without"])] = None,
    rounds: Annotated[int, typer.Option(min=1, metavar="N", help=_HELP["rounds"])] = 15,
    only_list: Annotated[bool, typer.Option("--list", help=_HELP["list"])] = False,
    warm_up: Annotated[bool, typer.Option("--warm-up", help=_HELP["warm_up"])] = False,
    cold_start: Annotated[bool, typer.Option("--cold-start", help=_HELP["cold_start"])] = False,
    output: Annotated[Path, typer.Option(metavar="DIR", help=_HELP["output"])] = FOLDER,
    save: Annotated[bool, typer.Option(help=_HELP["save"])] = True,
    resume: Annotated[bool, typer.Option("--resume", help=_HELP["resume"])] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help=_HELP["overwrite"])] = False,
    commit: Annotated[str | None, typer.Option(metavar="REF", help=_HELP["commit"])] = None,
    stated_commit: Annotated[str | None, typer.Option(metavar="HASH", help=_HELP["stated_commit"])] = None,
    stated_date: Annotated[str | None, typer.Option(metavar="DATE", help=_HELP["stated_date"])] = None,
    confirm: Annotated[Confirmation | None, typer.Option(help=_HELP["confirm"])] = None,
    memory: Annotated[float | None, typer.Option(min=1, metavar="GB", help=_HELP["memory"])] = None,
) -> None:
    """Check and time forward and backward in bf16, beside PyTorch and the peers that are installed.

    Exits with 1 if Tigon failed or was inaccurate on a workload.
    """
    names, left_out = names or [], _left_out(peer or [], without or [], warm_up)
    for name in names:
        require_known("NAME", name, [*known_names(), *longest.SEARCHES])
    searches = [search for name, search in longest.SEARCHES.items() if name in names]
    _refuse(len(searches) > 1, "NAME", f"a run takes either {LONGEST}")
    _refuse(confirm and not searches, "--confirm", f"it applies only to {LONGEST}")
    _refuse(memory and not searches, "--memory", f"it applies only to {LONGEST}")
    _refuse(resume and overwrite, "--resume", "it keeps what --overwrite replaces")
    _refuse(commit is not None and stated_commit is not None, "--stated-commit", "--commit already says which it is")
    _refuse(searches and (commit is not None or warm_up), "NAME", f"{LONGEST} takes no --commit or --warm-up")
    _refuse(cold_start and (commit is not None or warm_up), "--cold-start", "it takes no --commit or --warm-up")
    stated = _stated_revision(stated_commit, stated_date)
    jobs = choose_jobs(names or known_names(), shape or (), size or (), series)
    _refuse(not jobs and not searches, "--shape", "no chosen workload's name holds it; --list shows them")
    if only_list:
        typer.echo("\n".join(map(str, jobs)))
        return

    meter, environment = open_meter(), describe_environment()
    jobs = _runnable(jobs, names)
    console = plain_console()
    try:
        revision = stated or (running_revision(output) if commit is None else resolve(Path.cwd(), commit))
        record = Record(output, revision, environment["device"]) if save and jobs and not warm_up else None
        rows: list[Row] = []
        if record is not None and not overwrite:
            rows += (row for job in jobs for row in record.earlier(job))  # a fault before an interruption still counts
            jobs = _not_yet_done(jobs, record, resume)
        with (
            contextlib.nullcontext(Kernels()) if commit is None else kernels_of(Path.cwd(), revision.commit) as kernels,
            unsloth_peer(sum(job.suits_unsloth for job in jobs), left_out) as unsloth,
        ):
            console.print(heading(environment), soft_wrap=True)
            runner = Runner(meter, rounds, left_out, kernels, revision, environment, record, unsloth, cold_start)
            rows += _run(console, runner, jobs, warm_up)
    except (GitError, ResultsError) as error:
        fail(str(error))
    for search in searches:
        limit = None if memory is None else round(memory * 1e9)
        print_longest(console, longest.LongSteps(Comparison(meter, rounds, left_out), search, limit), confirm)
    faults = {f"{r.op}: {r.workload}" for r in rows if r.is_tigon and r.status in (Status.FAILED, Status.INACCURATE)}
    if faults:
        fail(f"Tigon failed or was inaccurate on {'; '.join(sorted(faults))}.", code=1)


def open_meter() -> Meter:
    device = default_device()
    if device.type not in ("cuda", "xpu") or not dispatch.HAS_TRITON or dispatch.INTERPRETED:
        fail("tigon bench times the kernels, so it needs a GPU and Triton, with TRITON_INTERPRET unset.")
    if not limits(device).kernels:
        fail(f"tigon bench times the kernels, and none runs on {device}: {dispatch.NO_KERNELS}.")
    return Meter(device)


def _run(console: Console, runner: Runner, jobs: list[Job], warm_up: bool) -> list[Row]:
    rows: list[Row] = []
    for number, job in enumerate(jobs, 1):
        title = f"[{number}/{len(jobs)}] {job}"
        try:
            with console.status(Text(title)):
                if warm_up:
                    console.print(
                        title, *(f"\n {n}: {fault}" for n, fault in runner.warm_up(job).items()), soft_wrap=True
                    )
                else:
                    rows += (found := runner.measure(job))
                    console.print("", workload_table(title, found))
        except DeviceLost as lost:
            culprit = ", ".join(lost.implementations) or "The floor"
            fail(f"{culprit} left the device unusable on {job} ({lost}). --resume goes on in a new process.", code=1)
        except KeyboardInterrupt:
            kept = (
                "" if runner.record is None else f" Finished workloads are in {runner.record.path}; --resume goes on."
            )
            fail(f"Interrupted at {job}.{kept}", code=130)
    for line in speed_summaries(rows):
        console.print(line, soft_wrap=True)
    if runner.record is not None:
        console.print(f"The results are in {runner.record.path}.", soft_wrap=True)
    return rows


def _left_out(peers: list[str], without: list[str], warm_up: bool) -> set[str]:
    known, peers, without = known_peers(), [name.lower() for name in peers], [name.lower() for name in without]
    ours = {TIGON.lower()} & set(without) if warm_up else set()  # so that a peer can compile in a process of its own
    for name in [*peers, *(name for name in without if name not in ours)]:
        require_known("--peer" if name in peers else "--without", name, known)
    return ours | {name for name in known if name in without or (peers and name not in peers)}


def _stated_revision(commit: str | None, date: str | None) -> Revision | None:
    if commit is None and date is None:
        return None
    _refuse(commit is None or date is None, "--stated-commit", "it and --stated-date go together")
    found = re.fullmatch(r"([0-9a-f]{40}|[0-9a-f]{64})(\+dirty)?", commit or "")
    if found is None:
        raise typer.BadParameter(
            f"{commit!r} is not a whole hash; `git rev-parse HEAD` gives it", param_hint="--stated-commit"
        )
    try:
        moment = datetime.fromisoformat(date or "")
    except ValueError:
        raise typer.BadParameter(
            f"{date!r} is not a time such as 2026-01-31T09:30:00Z", param_hint="--stated-date"
        ) from None
    return Revision(found[1], moment if moment.tzinfo else moment.replace(tzinfo=UTC), dirty=bool(found[2]))


def _runnable(jobs: list[Job], names: list[str]) -> list[Job]:
    """Leaves out the steps whose libraries are absent, unless they were asked for."""
    needs = {name: scenario.libraries for name, scenario in SCENARIOS.items()}
    needs |= {name: search.scenario.libraries for name, search in longest.SEARCHES.items()}
    for name in dict.fromkeys([*(job.op for job in jobs), *names]):
        libraries = needs.get(name, [])
        if lacking := next((library for library in libraries if importlib.util.find_spec(library) is None), None):
            if name in names or (STEP in names and lacking == "transformers"):
                fail(f"{name} needs {lacking}, which this machine lacks.")
            typer.echo(f"Leaving out {name}: it needs {lacking}.", err=True)
            jobs = [job for job in jobs if job.op != name]
    return jobs


def _not_yet_done(jobs: list[Job], record: Record, resume: bool) -> list[Job]:
    done = [job for job in jobs if record.earlier(job)]
    if done and not resume:
        fail(
            f"{record.path} already has results for {len(done)} of these {len(jobs)} workloads, such as {done[0]}. "
            "--resume runs the rest, --overwrite replaces them, and --no-save only prints."
        )
    if done:
        typer.echo(f"Passing over {len(done)} of {len(jobs)} workloads, which have results.", err=True)
    return [job for job in jobs if not record.earlier(job)]


def _refuse(wrong: object, hint: str, message: str) -> None:
    if wrong:
        raise typer.BadParameter(message, param_hint=hint)
