-- Publishes one message per channel and call: a MessagePack array of all the items added for it.
local PACK = import 'schema'
local call = import 'base'

local Publisher = {}
local messages = {}

-- Adds one item, given in parts. They are joined only once, since Lua hashes every string that it makes.
function Publisher.add(channel, ...)
  local parts = messages[channel] or { '', items = 0 }
  messages[channel], parts.items = parts, parts.items + 1
  for i = 1, select('#', ...) do parts[#parts + 1] = select(i, ...) end
end

function Publisher.send()
  for channel, parts in pairs(messages) do
    parts[1] = PACK.array_header(parts.items)
    call('SPUBLISH', channel, table.concat(parts))
  end
end

function Publisher.has_subscriber(channel)
  return call('PUBSUB', 'SHARDNUMSUB', channel)[2] > 0
end

return Publisher
