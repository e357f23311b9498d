"""Redis or Valkey as a store. Each step is one Lua call on keys that share a hash tag."""
