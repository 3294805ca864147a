"""What a user could pick instead of gpukit. Each op's peers are one small module, and one row here."""

from gpukit.bench.peers import attention, attention_backward, contract, ger, permute, softmax
from gpukit.bench.peers.libraries import Peer

_PEERS = {
    "transpose": permute.PEERS,
    "batched-transpose": permute.PEERS,
    "permute": permute.PEERS,
    "ger": ger.PEERS,
    "softmax": softmax.PEERS,
    "attention": attention.PEERS,
    "attention-backward": attention_backward.PEERS,
    "matmul": contract.MATMUL,
    "contract": contract.CONTRACT,
    "conv2d": contract.CONV2D,
}
FAMILIES = tuple(dict.fromkeys(peer.family for peers in _PEERS.values() for peer in peers))


def peers_of(op: str) -> dict[str, Peer]:
    return {peer.name: peer for peer in _PEERS.get(op, ())}
