"""Whether the console's pages open as quickly on a long run, and in a large store, as on small ones."""

import contextlib
import subprocess
import urllib.request
from collections.abc import Callable, Iterator
from functools import partial

import onceward as ow

from .compare import RUST_STEPS
from .contenders.onceward import counter
from .report import at_most, ratios, table
from .trials import DATABASES, LONG_PATIENCE_S, Bench, figures_of
from .workers import median_ms
from .workloads import Figures, sized

# So many runs, and one of so many steps. The small ones just fill a page.
SIZES = {"small": (100, 100), "large": (sized(100_000), sized(10_000))}
PAGES = {"inbox": "", "runs": "/runs", "a run": "/run?id=long"}


@contextlib.contextmanager
def _signed_in(store: str) -> Iterator[Callable[[str], bytes]]:
    with subprocess.Popen(["onceward", "ui", "--store", store], stdout=subprocess.PIPE, text=True) as console:
        try:
            assert console.stdout
            browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
            home = browser.open(console.stdout.readline().strip()).url
            yield lambda path: browser.open(home + path).read()
        finally:
            console.terminate()


def _opening(load: Callable[[str], bytes]) -> Figures:
    return {name: median_ms(partial(load, path)) for name, path in PAGES.items()}


def console(bench: Bench) -> None:
    for database in DATABASES:
        with contextlib.ExitStack() as stack:
            trials = {}
            for name, (runs, steps) in SIZES.items():
                store = stack.enter_context(bench.store(database))
                figures_of([str(RUST_STEPS), store, str(runs), "1"], patience=LONG_PATIENCE_S)
                with ow.Runtime(store) as runtime:
                    runtime.run("long", counter, steps)
                trials[name] = partial(_opening, stack.enter_context(_signed_in(store)))
            rounds = bench.interleave(trials, most=5)
        table(f"The console, {database}, in ms", rounds)
        for page, small in rounds["small"].items():
            at_most(1.5, f"large ÷ small, {page}", ratios(rounds["large"][page], small))
