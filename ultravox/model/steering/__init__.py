"""Whatever changes a token's odds, behind one protocol: trust, the CTC guide, the loop guard and the grammar."""
