"""A real Ray cluster and a real S3 server for tests, both on loopback.

Each sets environment variables while it is entered, so child processes reach it too. Enter `s3_bucket` first, so that
Ray's workers inherit its variables. To run a command beside both, with $RAY_ADDRESS and $MARIN_PREFIX set:

    python services.py COMMAND...
"""

import contextlib
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock


@contextlib.contextmanager
def s3_bucket():
    """Gives the URL of an empty bucket."""
    import s3fs
    from moto.server import ThreadedMotoServer

    env = {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with mock.patch.dict(os.environ, env), contextlib.ExitStack() as stack:
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        stack.callback(server.stop)
        stack.callback(s3fs.S3FileSystem.clear_instance_cache)
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        s3fs.S3FileSystem().mkdir("bucket")
        yield "s3://bucket"


@contextlib.contextmanager
def ray_on_loopback():
    """Keeps any Ray that starts meanwhile on this machine, and its files in a folder of their own."""
    # In /tmp, because the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file Ray asks the clouds' metadata servers where it is, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            # Workers that nobody asked for only cost time.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_health_check_period_ms": "1000",
            "RAY_raylet_start_wait_time_s": "120",
        }
        with mock.patch.dict(os.environ, env), contextlib.ExitStack() as stack:
            if "ray" in sys.modules:  # It reads this switch on import, and otherwise looks for a route to the internet.
                stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            yield


class RayCluster:
    def __init__(self, cpus):
        from ray.cluster_utils import Cluster

        self._cluster, self._cpus = Cluster(), cpus
        self.nodes = []  # The living ones, head first.

    @property
    def address(self):
        return self._cluster.address

    def add_node(self, cpus=None, **options):
        """Ray allows this only in the main thread."""
        head = {} if self.nodes else {"include_dashboard": False, "no_monitor": True, "include_log_monitor": False}
        node = self._cluster.add_node(num_cpus=cpus or self._cpus, node_ip_address="127.0.0.1", **head, **options)
        self.nodes.append(node)

    def kill_node(self):
        """Ends the newest node with SIGKILL, as if its machine had been taken away."""
        self._cluster.remove_node(self.nodes.pop(), allow_graceful=False)


@contextlib.contextmanager
def ray_cluster(nodes=2, cpus=1):
    """Gives a `RayCluster` of that many nodes, with that many CPUs each."""
    with ray_on_loopback(), contextlib.ExitStack() as stack:
        cluster = RayCluster(cpus)
        stack.callback(cluster._cluster.shutdown)
        for _ in range(nodes):
            cluster.add_node()
        yield cluster


if __name__ == "__main__":
    with s3_bucket() as bucket, ray_cluster() as cluster:
        env = {**os.environ, "RAY_ADDRESS": cluster.address, "MARIN_PREFIX": f"{bucket}/store"}
        status = subprocess.call(sys.argv[1:], env=env)
    sys.exit(status)
