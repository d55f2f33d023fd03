-- What every script of a shard starts from.
--
-- KEYS[1] is the shard's anchor and KEYS[2] a key that never exists. While Cluster moves the slot,
-- that pair gets the script refused whole, where undeclared keys would have it torn halfway.
-- ARGV[1] holds the named parameters as JSON. Bytes follow it, as each script's header says.
--#include constants

local call = redis.call
local SHARD = KEYS[1]
local P = string.sub(SHARD, 1, -#'shard' - 1)
local params = cjson.decode(ARGV[1])

local header = call('HMGET', SHARD, 'min_version', 'settings', 'replication')
local min_version = tonumber(header[1]) or 1
if min_version > SCRIPT_VERSION then return { '!outdated', min_version } end
if min_version < OLDEST_COMPATIBLE then redis.pcall('HSET', SHARD, 'min_version', OLDEST_COMPATIBLE) end

local STEPS = 200 -- jobs that one call assigns, ends or moves; the next call goes on from there
local INLINE = 65536 -- larger payloads are fetched, so that they hold up nobody else's

-- Times are milliseconds on the server's clock.
local clock = call('TIME')
local micros = clock[1] * 1000000 + clock[2]
local now = math.floor(micros / 1000)

-- Unique, and sorts by time. Unlike a counter, it does not repeat after a failover lost writes.
local function stamp()
  micros = micros + 1
  return string.format('%016.0f', micros)
end

local stored_settings
local function setting(name)
  stored_settings = stored_settings or cjson.decode(header[2] or '{}')
  return stored_settings[name] or DEFAULT_SETTINGS[name]
end

-- Changes with a restart or a failover, either of which may have lost writes. The sweep keeps it.
local stored_server
local function this_server()
  stored_server = stored_server or string.sub(call('HGET', SHARD, 'replication') or '', 1, 8)
  return stored_server
end

-- JSON records in one hash, read at most once per call and written back by `write`.
local function Records(key)
  local known, changed, records = {}, {}, {}

  function records.get(id)
    if known[id] == nil then
      local stored = call('HGET', key, id)
      known[id] = stored and cjson.decode(stored)
    end
    return known[id]
  end

  function records.put(id, record) -- false deletes
    known[id], changed[id] = record, true
  end

  function records.write(each)
    for id in pairs(changed) do
      if known[id] then
        call('HSET', key, id, cjson.encode(known[id]))
      else
        call('HDEL', key, id)
      end
      if each then each(id, known[id]) end
    end
  end

  return records
end

-- A hash that is bounded with no upkeep: when KEY is full it replaces KEY:old, and both expire.
local function RotatingHash(key)
  local hash, old, most_fields = {}, key .. ':old', 100000

  function hash.get(fields)
    local values, older = call('HMGET', key, unpack(fields)), call('HMGET', old, unpack(fields))
    for i = 1, #fields do values[i] = values[i] or older[i] end
    return values
  end

  function hash.set(fields_and_values, lifetime)
    if call('HLEN', key) >= most_fields then
      call('UNLINK', old)
      call('RENAME', key, old)
    end
    call('HSET', key, unpack(fields_and_values))
    call('PEXPIRE', key, lifetime)
  end

  return hash
end

local function subscribed(channel)
  return call('PUBSUB', 'SHARDNUMSUB', channel)[2] > 0
end

-- What goes before bytes in MessagePack. cmsgpack would call them text.
local function binary(bytes)
  return struct.pack('>BI4', 0xc6, #bytes)
end

-- Each channel gets one message per call: a MessagePack array of all that was posted to it.
local Mail = {}
local letters = {}

-- Posts one item, in parts. They are joined only once, as Lua reads all of every string that it makes.
function Mail.post(channel, ...)
  local pile = letters[channel] or { '', items = 0 }
  letters[channel], pile.items = pile, pile.items + 1
  for i = 1, select('#', ...) do pile[#pile + 1] = select(i, ...) end
end

function Mail.send()
  for channel, pile in pairs(letters) do
    pile[1] = struct.pack('>BI4', 0xdd, pile.items)
    call('SPUBLISH', channel, table.concat(pile))
  end
end

-- Where a job arrived or a slot came free in this call: all that the dispatcher needs to look at.
local woken = { pools = {}, workers = {} }
