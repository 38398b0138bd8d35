# For editors and type checkers, which can't see the names that __init__.py loads on first use.
from tailgate.config import Settings as Settings
from tailgate.errors import ConfigError as ConfigError
from tailgate.runtime.wiring import create_app as create_app

__version__: str
