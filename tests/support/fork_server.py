"""Imports torch and fairseq once, then runs each job in a forked child, which saves seconds a command.

Each line of standard input is a JSON request: jobs to run side by side, and a time limit. Each reply lists their exit
codes. The server never imports lsaccel, so a child starts as a new ``fairseq-train`` would.
"""

import atexit
import contextlib
import copy
import gc
import json
import os
import signal
import sys
import time
import traceback
import types

GRACE_SECONDS = 5  # how long the other ranks may go on after one has failed


def become(job):
    """Turn this forked child into the job's process. Never returns."""
    status = 1
    try:
        os.setsid()
        for descriptor, (name, mode) in enumerate([("stdin", "rb"), ("stdout", "wb"), ("stderr", "wb")]):
            with open(job[name], mode) as file:
                os.dup2(file.fileno(), descriptor)
        os.chdir(job["cwd"])
        os.environ.clear()
        os.environ.update(job["env"])
        sys.path[:0] = filter(None, job["env"].get("PYTHONPATH", "").split(os.pathsep))
        sys.argv = ["-c", *job["args"]]
        exec(compile(job["code"], "<job>", "exec"), {"__name__": "__main__"})
        status = 0
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            status = stop.code or 0
        else:
            print(stop.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(BaseException):
            atexit._run_exitfuncs()
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def wait_for(children, timeout):
    deadline = time.monotonic() + timeout
    codes = {}
    while len(codes) < len(children) and time.monotonic() < deadline:
        time.sleep(0.01)
        for child in set(children) - set(codes):
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                codes[child] = os.waitstatus_to_exitcode(status)
                if codes[child]:
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    for child in children:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)  # also the data loaders that a crashed job left behind
        if child not in codes:
            codes[child] = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return [codes[child] for child in children]


def copy_node(node, memo):
    """A deep copy of one of omegaconf's nodes, without the constructors and checks that it has already passed."""
    twin = memo[id(node)] = object.__new__(type(node))
    state, metadata = vars(node), object.__new__(type(node._metadata))
    flags, resolved = node._metadata.flags.copy(), node._metadata.resolver_cache.copy()
    vars(metadata).update(vars(node._metadata), flags=flags, resolver_cache=resolved)
    vars(twin).update(state, _metadata=metadata)
    vars(twin).update({name: copy.deepcopy(state[name], memo) for name in ("_parent", "_content") if name in state})
    return twin


def shorten_configuring():
    """Copying its configuration would otherwise be half of a tiny fairseq run. The results are the same.

    To assign a node, omegaconf 2.0 copies its whole tree and then drops all but the node. Here the tree is left out.
    One parse then fills hydra's caches for all children.
    """
    from fairseq import options
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf
    from omegaconf import DictConfig, ListConfig, ValueNode, basecontainer

    def copy_without_parent(node):
        return copy.deepcopy(node, {id(node._get_parent()): node._get_parent()})

    basecontainer.copy = types.SimpleNamespace(copy=copy.copy, deepcopy=copy_without_parent)
    for kind in (DictConfig, ListConfig, *ValueNode.__subclasses__()):
        kind.__deepcopy__ = copy_node
    flags = ["data", "--arch", "transformer", "--optimizer", "adam"]
    convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser(), flags))


def serve():
    sys.path.pop(0)  # this file's folder
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import fairseq  # noqa: F401
    import torch._dynamo  # noqa: F401  (torch's optimizers import it on first use)

    shorten_configuring()
    sys.stdout.flush()
    gc.freeze()
    for line in requests:
        request = json.loads(line)
        children = [os.fork() or become(job) for job in request["jobs"]]
        print(json.dumps(wait_for(children, request["timeout"])), file=replies, flush=True)


if __name__ == "__main__":
    serve()
