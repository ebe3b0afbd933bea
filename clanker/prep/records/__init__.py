"""From records of any format to documents: which fields hold the text, or the conversation."""
