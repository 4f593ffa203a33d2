import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.attention, self.drop = nn.MultiheadAttention(16, 8, dropout), nn.Dropout(0.2)

    def forward(self, x, mask):
        return x + self.drop(self.attention(x, x, x, attn_mask=mask)[0])


class QueryDecoder(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layers = nn.ModuleList(Block(dropout) for _ in range(2))

    def forward(self, queries, ref_points, tgt_mask=None):
        for layer in self.layers:
            queries = layer(x=queries + torch.sin(ref_points), mask=tgt_mask)
        return queries
