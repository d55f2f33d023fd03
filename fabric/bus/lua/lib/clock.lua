-- Times are milliseconds on the server's clock, never a host's.
local call = import 'base'

local time = call('TIME')
local micros = time[1] * 1000000 + time[2]
local now = math.floor(micros / 1000)

-- A unique id that sorts by time. Unlike a counter, it does not repeat after a failover lost writes.
local function stamp()
  micros = micros + 1
  return string.format('%016.0f', micros)
end

return now, stamp
