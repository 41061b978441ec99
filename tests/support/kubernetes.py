"""A private Kubernetes control plane on loopback. It has no node, so its pods are admitted and never run."""

import json
import os
import secrets
import subprocess
from contextlib import contextmanager

from support.servers import free_port, wait_for


@contextmanager
def control_plane(folder):
    """Yield the environment in which `kubectl` uses it."""
    env = {
        "PATH": f"{os.environ['KUBERNETES_BIN']}:{os.environ['PATH']}",
        "KUBECONFIG": str(folder / "kubeconfig"),
        "HOME": str(folder),
    }
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token, key = free_port(), secrets.token_hex(), folder / "accounts.key"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{folder}/apiserver.crt"}
    config = {
        "clusters": [{"name": "check", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "check", "context": {"cluster": "check", "user": "admin"}}],
        "current-context": "check",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    processes = []

    def start(program, **flags):
        command = [program, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
        with (folder / f"{program}.log").open("w") as log:
            processes.append(subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log))

    def ready():
        assert all(process.poll() is None for process in processes), f"see the logs in {folder}"
        return not subprocess.run(
            ["kubectl", "get", "--raw=/readyz"], env=env, capture_output=True
        ).returncode

    try:
        start(
            "etcd",
            listen_client_urls=store,
            advertise_client_urls=store,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
        )
        start(
            "kube-apiserver",
            etcd_servers=store,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=port,
            cert_dir=folder,
            token_auth_file="tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer="https://127.0.0.1",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.0.0.0/24",
        )
        wait_for(ready, "the API server", 240)
        start(
            "kube-controller-manager",
            kubeconfig=env["KUBECONFIG"],
            secure_port=0,
            leader_elect="false",
            controllers="deployment,replicaset,statefulset,serviceaccount",
        )
        yield env
    finally:
        for process in reversed(processes):
            process.kill()
            process.wait()
