-- A cache whose size is bounded with no sweeping: when KEY is full it replaces KEY:old, and both expire.
local call = import 'base'

local RotatingHash = {}

function RotatingHash.get(key, fields)
  local values, older = call('HMGET', key, unpack(fields)), call('HMGET', key .. ':old', unpack(fields))
  for i = 1, #fields do values[i] = values[i] or older[i] end
  return values
end

function RotatingHash.set(key, fields_and_values, lifetime)
  local MAX_FIELDS = 100000
  if call('HLEN', key) >= MAX_FIELDS then
    call('UNLINK', key .. ':old')
    call('RENAME', key, key .. ':old')
  end
  call('HSET', key, unpack(fields_and_values))
  call('PEXPIRE', key, lifetime)
end

return RotatingHash
