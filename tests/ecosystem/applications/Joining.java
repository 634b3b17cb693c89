import java.time.Duration;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.TimeWindows;

/** Joins orders to their customers' regions and counts them, until its standard input ends. */
public class Joining {
    public static void main(String[] arguments) throws Exception {
        var builder = new StreamsBuilder();
        var joined = builder.<String, String>stream("orders")
            .join(builder.<String, String>table("regions"), (order, region) -> region + " " + order);
        joined.to("joined");
        joined.groupBy((customer, order) -> order.split(" ")[0])
            .windowedBy(TimeWindows.ofSizeAndGrace(Duration.ofSeconds(1), Duration.ofHours(1)))
            .count()
            .toStream()
            .map((key, count) -> KeyValue.pair(key.key() + " " + key.window().start(), "" + count))
            .to("counts");

        var config = new Properties();
        config.put("application.id", "app");
        config.put("bootstrap.servers", arguments[0]);
        config.put("state.dir", "state");
        config.put("processing.guarantee", "exactly_once_v2");
        config.put("default.key.serde", Serdes.StringSerde.class);
        config.put("default.value.serde", Serdes.StringSerde.class);
        try (var streams = new KafkaStreams(builder.build(), config)) {
            streams.setStateListener((state, former) -> {
                if (state == KafkaStreams.State.ERROR) Runtime.getRuntime().halt(1);
            });
            streams.start();
            System.in.read();
        }
    }
}
