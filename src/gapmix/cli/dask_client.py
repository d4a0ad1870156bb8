"""The Dask client that ``--scheduler`` opens."""

lazy from distributed import Client

from gapmix.utils.errors import InputError

_CONNECTION_TIMEOUT_SECONDS = 10

_open_clients: list[Client] = []


def open_dask_client(address: str) -> None:
    """Connect to the scheduler at `address`. It is Dask's default scheduler until `close_dask_clients` is called."""
    try:
        _open_clients.append(Client(address, timeout=_CONNECTION_TIMEOUT_SECONDS))
    except ImportError:
        raise InputError("--scheduler requires the packages dask and distributed. Install them.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach the scheduler at {address}: {error}") from None


def close_dask_clients() -> None:
    """Close every client that `open_dask_client` opened."""
    while _open_clients:
        _open_clients.pop().close()
