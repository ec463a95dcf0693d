"""From encoded conversations to rows of one length."""
