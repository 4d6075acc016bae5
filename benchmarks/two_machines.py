"""One run under torchrun across two network namespaces, beside the same run in one process. It needs root."""

import argparse
import json
import os
import subprocess
import sys

from running import scratch_folder, train


def ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, since the namespaces reach nothing but each other")
    parser.add_argument("data")
    parser.add_argument("--engine", default="fsdp")
    options = parser.parse_args()
    flags = ["--max-steps", "6", "--batch-size", "5", "--dropout", "0", "--set", "dtype=fp32"]
    names = [f"snug{os.getpid()}-{node}" for node in (0, 1)]

    with scratch_folder() as folder:
        alone = train(options.model, options.data, folder / "alone", *flags)
        try:
            for name in names:
                ip(f"netns add {name}")
            ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
            nodes = []
            for node, name in enumerate(names):
                for words in (
                    f"addr add 10.77.0.{node + 1}/24 dev wire",
                    "link set wire up",
                    "link set lo up",
                ):
                    ip(f"-n {name} {words}")
                command = [
                    "ip",
                    "netns",
                    "exec",
                    name,
                    sys.executable,
                    "-m",
                    "torch.distributed.run",
                    "--nnodes=2",
                ]
                command += [f"--node-rank={node}", "--master-addr=10.77.0.1", "-m", "snugtune", "train"]
                command += [options.model, options.data, "--out", folder / "run", "--engine", options.engine]
                environment = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
                nodes.append(
                    subprocess.Popen([*command, "--json", *flags], stdout=subprocess.PIPE, env=environment)
                )
            first, second = (node.communicate()[0] for node in nodes)
        finally:
            for name in names:
                ip(f"netns delete {name}")
    if any(node.returncode for node in nodes) or second:
        sys.exit("A node failed, or the second one printed.")
    spread = json.loads(first)
    gap = max(abs(a / b - 1) for a, b in zip(spread["losses"], alone["losses"], strict=True))
    print(
        f"On {spread['plan']['setup']['processes']} nodes, the losses are within {gap:.1e} of one process's, relative."
    )


if __name__ == "__main__":
    main()
