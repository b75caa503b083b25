from cli.bench_rig import rig  # noqa: F401
