"""Operations. Each builds a new state dict from headers alone, and finds every error that headers can show."""
