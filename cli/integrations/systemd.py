"""The system broker as a service under its own user."""

from gpuquota.cli.integrations.guide import Choices, Guide, python, starter_config
from gpuquota.quota.folder import SYSTEM_CONFIG

_UNIT = """\
[Unit]
Description=gpuquota broker: GPU memory limits for each job
After=nvidia-persistenced.service nss-user-lookup.target
StartLimitIntervalSec=0

[Service]
Type=notify
User=gpuquota
Group=gpuquota
# The driver's device files are made on first use by a setuid helper, which this service may not run.
ExecStartPre=-+nvidia-modprobe -u -c 0
ExecStartPre=-+nvidia-smi -L
ExecStart={command} serve
ExecReload={command} serve --check
ExecReload=/bin/kill -HUP $MAINPID
Restart=always
RestartSec=1
# Jobs are not in this unit, and run on while it restarts. Containers mount the folder, so it stays.
RuntimeDirectory=gpuquota
RuntimeDirectoryMode=0755
RuntimeDirectoryPreserve=yes
StateDirectory=gpuquota
StateDirectoryMode=0700
LimitNOFILE=524288
UMask=0077

# For `gpuquota stop`.
CapabilityBoundingSet=CAP_KILL
AmbientCapabilities=CAP_KILL
NoNewPrivileges=yes
ProtectSystem=strict
ProtectHome=read-only
PrivateTmp=yes
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
LockPersonality=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM
# Left out on purpose: PrivateDevices and ProtectClock hide the GPUs, and PrivateUsers and ProtectProc
# hide whose each process is.

[Install]
WantedBy=multi-user.target
"""


def guide(choices: Choices) -> Guide:
    steps = Guide()
    steps.needs_everyone_to_read_the_install()
    steps.say("Runs one broker for every user of this machine. Do these steps as root. First its account:")
    steps.write("/etc/sysusers.d/gpuquota.conf", 'u gpuquota - "gpuquota broker" /var/lib/gpuquota\n')
    steps.run("systemd-sysusers /etc/sysusers.d/gpuquota.conf")
    steps.say("Its rules, unless you have some. Once this file exists, no job starts a broker of its own.")
    steps.write(SYSTEM_CONFIG, starter_config(choices.limit), keep=True)
    steps.say("The service. Where only a group may open /dev/nvidia*, add SupplementaryGroups= for it.")
    command = f"{_quote(python())} -I -m gpuquota"
    steps.write("/etc/systemd/system/gpuquota.service", _UNIT.format(command=command))
    steps.run("systemctl daemon-reload", "systemctl enable --now gpuquota")
    steps.say("After changing the rules, and to cap every shell:", _NEXT)
    return steps


_NEXT = "systemctl reload gpuquota\ngpuquota integrate login"


def _quote(program: str) -> str:
    """systemd expands specifiers in a command's first word, but not variables."""
    return '"' + program.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
