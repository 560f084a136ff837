"""W&B is a loopback stand-in, with a sweep of one trial. Comet has no key, and the page keeps it offline."""

import os
import sys
from multiprocessing.util import Finalize

from standins import KEY, WandBServer

_server = WandBServer().__enter__()
_server.trials.append(("trial", {"optimizer.lr": 0.05}))
sweep_id = "me/sums/rates"

for _name in [name for name in os.environ if name.startswith(("WANDB_", "COMET_"))]:
    del os.environ[_name]
os.environ.update(_server.environment(os.getcwd()), WANDB_API_KEY=KEY, WANDB_BASE_URL=_server.url)


def _close():
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()
    _server.__exit__()


Finalize(None, _close, exitpriority=0)  # a worker process may end without calling what atexit holds
