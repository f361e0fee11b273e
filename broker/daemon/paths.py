"""Where a broker's config and state are, and reading the config."""

import os
import socket
import zlib

from gpuquota.broker.host import peers
from gpuquota.broker.host.background import within
from gpuquota.quota import folder as folders
from gpuquota.quota.bounds import MAX_CONFIG_BYTES
from gpuquota.quota.config import Config, parse_config
from gpuquota.quota.errors import ConfigError
from gpuquota.quota.text import printable


class Settings:
    def __init__(self, folder: folders.Folder, config_path: str | None) -> None:
        home = os.path.expanduser("~")
        self.config_path = os.path.abspath(config_path or folders.config_path(os.environ, folder, home))
        self._must_exist = config_path is not None
        self.state_folder = os.path.abspath(folders.state_folder(os.environ, folder, home))
        if folder.kind != "system" and not os.environ.get("GPUQUOTA_STATE_DIR"):
            # One home may serve many machines, and several brokers on each.
            self.state_folder += f"/{socket.gethostname()}-{zlib.crc32(os.fsencode(folder.path)):08x}"
        elif os.path.basename(os.path.dirname(folder.path)) == folders.ANNEXES_NAME:
            self.state_folder += f"/{folders.ANNEXES_NAME}/{os.path.basename(folder.path)}"

    def read_config_within(self, seconds: float) -> Config | None:
        """None if its file system has stalled."""
        return within(seconds, self.read_config)

    def read_config(self) -> Config:
        """Raises ConfigError. A file that nobody named may be absent, but not vanish: quotas would go too."""
        try:
            with open(self.config_path, "rb") as file:
                data = file.read(MAX_CONFIG_BYTES + 1)
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not self._must_exist:
                return Config()
            raise ConfigError(f"{printable(self.config_path)} cannot be read: {error.strerror}") from None
        self._must_exist = True
        return parse_config(data, self.config_path, peers.user_exists, peers.group_exists)
