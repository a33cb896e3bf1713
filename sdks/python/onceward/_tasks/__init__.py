"""Following the tasks and timers of an agent, so that its run does not depend on how fast the machine is.

`hooks` sees them start, `origins` tells whose they are, and `timers` hands the agent's own timers to the driver.
`waiting` tells what a task waits for, `locks` who holds a lock, and `code` what a task may yet do. With those, `ending`
finishes the work that an agent leaves behind, and `idle` tells the driver whether an agent can still move, for
which `threads` looks at a blocking one. `failures` sees the errors that nothing awaited, and `polling` refuses a loop
of sleeps round a question.
"""

from .ending import finish, inside, unwind
from .hooks import follow
from .idle import answer_for_threads, let_go, watch

__all__ = ["answer_for_threads", "finish", "follow", "inside", "let_go", "unwind", "watch"]
