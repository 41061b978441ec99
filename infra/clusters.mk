.PHONY: test-slurm test-kubernetes

KUBERNETES_BIN ?= $(CURDIR)/build/kubernetes/bin

# `trialfleet slurm` on a private Slurm of one node, from Debian's packages. It needs root.
test-slurm: system $(VENV)/.dev
	@[ -x /usr/sbin/slurmctld ] && [ -x /usr/sbin/slurmd ] || \
		{ echo "First run: apt-get install --no-install-recommends slurmctld slurmd slurm-client munge"; exit 1; }
	pytest tests/operating/slurm_check.py $(ARGS)

# infra/kubernetes on a private API server, which micromamba installs from conda-forge.
test-kubernetes: system $(VENV)/.dev
	@[ -x "$(KUBERNETES_BIN)/kube-apiserver" ] || micromamba create --yes --quiet --prefix "$(dir $(KUBERNETES_BIN))" \
		--channel conda-forge kubernetes-server=1.34 kubernetes-client=1.34 etcd
	KUBERNETES_BIN="$(KUBERNETES_BIN)" pytest tests/operating/kubernetes_check.py $(ARGS)
