import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;

/** Copies one topic to another exactly once, until its standard input ends. */
public class Pipeline {
    public static void main(String[] arguments) throws Exception {
        var builder = new StreamsBuilder();
        builder.stream(arguments[1]).to(arguments[2]);
        var config = new Properties();
        config.put("application.id", arguments[2]);
        config.put("bootstrap.servers", arguments[0]);
        config.put("state.dir", arguments[3]);
        config.put("processing.guarantee", "exactly_once_v2");
        config.put("default.key.serde", Serdes.ByteArraySerde.class);
        config.put("default.value.serde", Serdes.ByteArraySerde.class);
        try (var streams = new KafkaStreams(builder.build(), config)) {
            streams.start();
            System.in.read();
        }
    }
}
