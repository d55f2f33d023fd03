#!lua
-- Puts rows from a backup into a `usage` or a `spending` hash. Counts only grow, so of two rows the one with
-- the larger first count is the later, and stays. A repeated restore therefore changes nothing.
-- params: key, expires
-- bytes:  each row's field and value
local call, params, reply = import 'base'

for i = 2, #ARGV, 2 do
  local stored = call('HGET', params.key, ARGV[i])
  if not stored or struct.unpack('<I8', stored) < struct.unpack('<I8', ARGV[i + 1]) then
    call('HSET', params.key, ARGV[i], ARGV[i + 1])
  end
end
call('PEXPIREAT', params.key, params.expires)
return reply()
