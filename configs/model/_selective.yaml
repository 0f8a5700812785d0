decay: per_token
